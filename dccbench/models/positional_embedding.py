"""Resize a position table from one token grid to another."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

Interpolation = Literal["bilinear", "bicubic"]


def resize_table(table: Tensor, old: tuple[int, int], new: tuple[int, int], mode: Interpolation) -> Tensor:
    """Resize the last H·W rows of (1, rows, C). Any rows before them belong to class tokens, and stay."""
    cells = old[0] * old[1]
    as_map = table[:, -cells:].transpose(1, 2).reshape(1, -1, *old)
    resized = F.interpolate(as_map, size=new, mode=mode, align_corners=False)
    return torch.cat([table[:, :-cells], resized.flatten(2).transpose(1, 2)], dim=1)
