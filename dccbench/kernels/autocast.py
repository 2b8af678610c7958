"""Step out of autocast, where a layer chooses its own precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def requested_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that a matrix product on x would run in."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    return torch.get_autocast_dtype(x.device.type)


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    # The meta device, which tools use to work out shapes, has no autocast to turn off.
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
