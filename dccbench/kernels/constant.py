"""A fixed table that follows its module's device but not its dtype."""

import torch
from torch import Tensor, nn


class Constant(nn.Module):
    """Holds float64 values as their bits, so that `.half()` or `.float()` on a model cannot round them."""

    bits: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("bits", values.contiguous().view(torch.int64), persistent=False)

    def to_dtype(self, dtype: torch.dtype) -> Tensor:
        return self.bits.view(torch.float64).to(dtype)
