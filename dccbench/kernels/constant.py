"""A fixed table that follows its module's device but not its dtype."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


class Constant(nn.Module):
    """Keeps its dtype. It is no buffer, so that `.half()` cannot round it, nor `.to_empty()` wipe it.

    It never goes to the meta device, since no state dict would bring its values back. Build it on the CPU.
    """

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = values.contiguous()
        self._follow(torch.empty(0).device)

    def beside(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.values.to(x.device, dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> Self:
        """`Module.to` calls this private hook. Without it `beside` would still be right, by a copy a call."""
        self._follow(fn(self.values).device)
        return self

    def _follow(self, device: torch.device) -> None:
        if device.type != "meta":
            self.values = self.values.to(device)
