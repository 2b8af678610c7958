"""Hand the top row of tokens to the gate, without paying for a whole tensor in the backward pass."""

from typing import Any

import torch
from torch import Tensor


def split_top_row(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return x and x[:, :1]. The first must feed one operator only, whose gradient is a tensor of its own.

    Autograd would pad the row's gradient with zeros and add the whole. This adds the row in place.
    """
    # A compiler fuses the padding into the next operation by itself.
    if torch.compiler.is_compiling() or not x.requires_grad:
        return x, x[:, :1]
    both: tuple[Tensor, Tensor] = _SplitTopRow.apply(x)
    return both


class _SplitTopRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.view_as(x), x[:, :1]

    @staticmethod
    def backward(ctx: Any, dx: Tensor, d_row: Tensor) -> Tensor:
        dx[:, :1].add_(d_row)
        return dx
