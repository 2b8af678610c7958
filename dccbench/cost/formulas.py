"""The work of each of PyTorch's primitive operators. docs/costs.md states the formulas."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The two kinds of work that the papers' convention leaves out, and all the rest.
FFT, FILTER, DENSE = "fft", "filter", "dense"
COMPLEX_PRODUCT_MACS = 4

# Takes a call's arguments and its first output. Gives the kind of work and its MACs, or None to count none.
Formula = Callable[[Sequence[Any], Tensor], tuple[str, float] | None]


def _dense(macs: float, like: Tensor) -> tuple[str, float]:
    return DENSE, macs * (COMPLEX_PRODUCT_MACS if like.is_complex() else 1)


def _product(left: int) -> Formula:
    return lambda args, output: _dense(output.numel() * args[left].shape[-1], output)


def _convolution(args: Sequence[Any], output: Tensor) -> tuple[str, float]:
    image, weight, *_ = args
    is_transposed = args[6]
    return _dense((image if is_transposed else output).numel() * math.prod(weight.shape[1:]), output)


def attention_macs(query: Tensor, key: Tensor, value: Tensor) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _recurrent(weights_of: Callable[[Sequence[Any]], Sequence[Tensor]]) -> Formula:
    """Each weight matrix is applied once to each position of each sequence."""
    return lambda args, _: (
        DENSE,
        math.prod(args[0].shape[:-1]) * sum(each.numel() for each in weights_of(args) if each.ndim == 2),
    )


def _elementwise_product(args: Sequence[Any], output: Tensor) -> tuple[str, float] | None:
    if not all(isinstance(factor, Tensor) for factor in args):
        return None
    if all(factor.is_complex() for factor in args):
        return FILTER, COMPLEX_PRODUCT_MACS * output.numel()
    # Broadcast beyond both factors, it is a matrix product that is waiting for its sum.
    if output.numel() > max(factor.numel() for factor in args):
        return DENSE, output.numel() * (2 if output.is_complex() else 1)
    return None


def _fft(signal: Tensor, axes: Sequence[int], *, half_spectrum: bool) -> tuple[str, float]:
    points = math.prod(signal.shape[axis] for axis in axes)
    return FFT, round(signal.numel() * math.log2(points) * (1 if half_spectrum else 2))


def _linear_system(cubes: float, squares: float) -> Formula:
    """For n×n matrices: so many times n³ for each, and so many times n for each value of the result."""

    def count(args: Sequence[Any], output: Tensor) -> tuple[str, float]:
        side = args[0].shape[-1]
        return _dense(round(cubes * side * args[0].numel() + squares * side * output.numel()), output)

    return count


def _norm(weight: int) -> Formula:
    return lambda args, output: (DENSE, output.numel() * (4 if args[weight] is None else 5))


def _batch_norm(args: Sequence[Any], output: Tensor) -> tuple[str, float]:
    """Instance norm also arrives here, as batch norm that takes its own statistics."""
    has_weight, takes_statistics = args[1] is not None, args[5]
    return DENSE, output.numel() * (1 + has_weight + 3 * takes_statistics)


def _mean(args: Sequence[Any], output: Tensor) -> tuple[str, float] | None:
    """PyTorch turns adaptive average pooling to 1×1 into exactly this call."""
    return (DENSE, args[0].numel()) if list(args[1:]) == [[-1, -2], True] else None


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_cdist_forward", "_euclidean_dist"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product(1)),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), _batch_norm),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), _recurrent(lambda args: args[1])),
    "mkldnn_rnn_layer": _recurrent(lambda args: args[1:3]),
    "convolution": _convolution,
    "mul": _elementwise_product,
    "_fft_r2c": lambda args, _: _fft(args[0], args[1], half_spectrum=args[3]),
    "_fft_c2r": lambda args, output: _fft(output, args[1], half_spectrum=True),
    "_fft_c2c": lambda args, output: _fft(output, args[1], half_spectrum=False),
    "_linalg_solve_ex": _linear_system(1 / 3, 1),
    "linalg_solve_triangular": _linear_system(0, 1 / 2),
    "linalg_inv_ex": _linear_system(1, 0),
    "linalg_cholesky_ex": _linear_system(1 / 6, 0),
    "native_layer_norm": _norm(2),
    "native_group_norm": _norm(1),
    "mean": _mean,
    "_adaptive_avg_pool2d": lambda args, _: (DENSE, args[0].numel()),
    "upsample_nearest2d": lambda _, output: (DENSE, output.numel()),
    **dict.fromkeys(
        ("upsample_bilinear2d", "grid_sampler_2d", "cudnn_grid_sampler"),
        lambda _, output: (DENSE, 4 * output.numel()),
    ),
}

# The rest count as no MACs: they move data, or do a fixed amount of work for each element.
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
