"""Step out of autocast, where a layer chooses its own precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

Matmul = Callable[[Tensor, Tensor], Tensor]


def matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype for the transform's matrices: the one that x or autocast asks for, but never fp16."""
    dtype = _autocast_dtype(x) or x.dtype
    # The filtered spectrum starts near 1e-4, where fp16 has few digits left. bf16 keeps its range.
    return torch.float32 if dtype == torch.float16 else dtype


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    # The meta device, which tools use to work out shapes, has no autocast to turn off.
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def matmul_in(dtype: torch.dtype, x: Tensor) -> Matmul:
    """Return a matrix product whose backward pass stays in `dtype`. Ask first, then enter `no_autocast`.

    That covers the forward pass alone, and torch.compile traces the backward one under its caller's autocast.
    """
    if _autocast_dtype(x) in (None, dtype) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return torch.matmul
    product: Matmul = (_Product if torch.compiler.is_compiling() else _ProductWithTangent).apply
    return product


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


class _Product(torch.autograd.Function):
    """Multiplies (B, N, I) by (B, I, O). Either may be one matrix for all, the left only if it is fixed."""

    generate_vmap_rule = True

    @staticmethod
    def forward(left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor]:
        left, right = ctx.saved_tensors
        with no_autocast(dy):
            d_right = left.flatten(0, 1).mT @ dy.flatten(0, 1) if right.ndim == 2 else left.mT @ dy
            return dy @ right.mT if ctx.needs_input_grad[0] else None, d_right


class _ProductWithTangent(_Product):
    """torch.compile would break its graph at a function that has these."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Any, d_left: Tensor, d_right: Tensor) -> Tensor:
        left, right = ctx.saved_tensors
        tangent: Tensor = d_left @ right + left @ d_right
        return tangent
