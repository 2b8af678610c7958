"""Operators that count as no MACs: those that move data, or do a fixed amount of work for each element."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MOVE_DATA = """
    _conj_physical _local_scalar_dense _linalg_check_errors _to_copy _unsafe_index _unsafe_view block_diag cat
    channel_shuffle clone complex constant_pad_nd copy diag_embed diagonal_scatter embedding fill flip gather
    im2col index index_copy index_fill index_put index_select lift_fresh lift_fresh_copy masked_fill
    masked_scatter masked_select nonzero pixel_shuffle pixel_unshuffle repeat repeat_interleave resize roll
    rot90 scatter select_scatter set slice_scatter squeeze stack t take transpose tril triu unsafe_split
    unsafe_split_with_sizes unsqueeze zero as_strided
"""
_PER_ELEMENT = """
    _fused_rms_norm _log_softmax _prelu_kernel _safe_softmax _softmax _thnn_fused_gru_cell
    _thnn_fused_lstm_cell _weight_norm_interface all amax amin aminmax any argmax argmin bernoulli bucketize
    col2im cummax cummin cumprod cumsum elu exponential floor_divide gelu glu hardshrink hardsigmoid hardswish
    hardtanh index_add leaky_relu linalg_vector_norm log_sigmoid_forward logcumsumexp logsumexp max mean
    median min mish native_dropout norm normal polar prod scatter_add scatter_reduce softplus softshrink sort
    std std_mean sum threshold topk trace uniform var var_mean
"""
_MOVES = re.compile(rf"{'|'.join(_MOVE_DATA.split())}|new_\w+|\w+_like|(reflection|replication)_pad\dd")
_COMPUTES = re.compile(rf"{'|'.join(_PER_ELEMENT.split())}|_?(adaptive_\w+_pool|upsample_)\w+")
_POOLS = re.compile(r"(?:avg|max)_pool(\d)d(?:_with_indices)?")


def elementwise_work(
    operator: Any, name: str, args: Sequence[Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> int | None:
    """Return None for anything unknown, so that a new kind of work is named and never a zero."""
    if operator.is_view or not inputs or _MOVES.fullmatch(name):
        return 0
    if pool := _POOLS.fullmatch(name):
        window = args[1] if len(args[1]) > 1 else args[1] * int(pool[1])
        return outputs[0].numel() * int(math.prod(window))
    packet = operator.overloadpacket
    if _COMPUTES.fullmatch(name) or any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    ):
        return max(tensor.numel() for tensor in (*inputs, *outputs))
    return None
