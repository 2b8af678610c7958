"""Copy host arrays to the device without waiting for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(array)
    # A copy from pageable memory may wait for the kernels that are already queued.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
