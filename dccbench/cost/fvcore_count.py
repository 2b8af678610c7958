"""fvcore's count, which is what the papers print as FLOPs: with attention, and without FFTs."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dccbench.cost.formulas import attention_macs
from dccbench.cost.watch import as_counted

_FUSED_ATTENTION = "aten::scaled_dot_product_attention"


def fvcore_macs(model: nn.Module, image: Tensor) -> int | None:
    """Return the MACs of one call, or None for a model that fvcore cannot trace."""
    # With gradients on, nn.MultiheadAttention keeps off its fast path, which fvcore would count as zero.
    with as_counted(model), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(model, image).set_op_handle(_FUSED_ATTENTION, _attention)
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        try:
            return int(analysis.total())
        except Exception:  # the tracer and fvcore's formulas raise errors of every type
            return None


def _attention(inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """fvcore is older than fused attention. This is its count of the two products that the kernel fuses."""
    return attention_macs(*(torch.empty(each.type().sizes(), device="meta") for each in inputs[:3]))
