"""A fixed table that follows its module's device but not its dtype."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class Constant(nn.Module):
    """Stays in float64, so that `.half()` or `.float()` on a model cannot round it for good."""

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values.contiguous(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.values = self.values.to(fn(self.values).device)
        return self
