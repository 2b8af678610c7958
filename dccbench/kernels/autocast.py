"""Step out of autocast, where a layer chooses its own precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype for the transform's matrices: the one that x or autocast asks for, but never fp16."""
    dtype = x.dtype
    if not x.is_meta and dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    # The filtered spectrum starts near 1e-4, where fp16 has few digits left. bf16 keeps its range.
    return torch.float32 if dtype == torch.float16 else dtype


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    # The meta device, which tools use to work out shapes, has no autocast to turn off.
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
