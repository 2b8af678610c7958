"""A fixed table that follows its module's device but not its dtype."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class Constant(nn.Module):
    """Stays in float64, so that `.half()` or `.float()` on a model cannot round it for good.

    It never goes to the meta device, since no state dict would bring its values back. Build it on the CPU.
    """

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values.contiguous(), persistent=False)
        self._follow(torch.empty(0).device)

    def beside(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.values.to(x.device, dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._follow(fn(self.values).device)
        return self

    def _follow(self, device: torch.device) -> None:
        if device.type != "meta":
            self.values = self.values.to(device)
