"""Evidence that two runs trained on the same batches."""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dccbench.data.draws import Draws
from dccbench.runtime.hardware import upload
from dccbench.runtime.ranks import Ranks

_MULTIPLIER = 6364136223846793005


class BatchFingerprint:
    """Two running digests of the batches that a model was given.

    `draws` covers which images were taken, in what order and with what augmentation, and is the same
    on every device. `pixels` covers the tensors themselves. It stays on the device, wraps at 64 bits,
    and adds up across ranks.
    """

    def __init__(self, draws: str, positions: NDArray[np.int64], image_size: int, ranks: Ranks) -> None:
        self.draws, self.positions, self._ranks = draws, positions, ranks
        self.pixels = torch.tensor(0, device=ranks.device)
        columns = image_size + 1
        # A different odd weight for each column of each image, so that flips and swaps show.
        self._weights = upload(2 * (positions[:, None] * columns + np.arange(columns)) + 1, ranks.device)

    def pixel_checksum(self) -> int:
        """Every rank must call this."""
        return int(self._ranks.add_up(self.pixels.clone()))

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self.draws, "pixels": self.pixel_checksum()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.draws = state["draws"]
        self.pixels.fill_(state["pixels"] if self._ranks.is_first else 0)

    def add_draws(self, draws: Draws) -> None:
        self.draws = hashlib.sha256(self.draws.encode() + draws.to_bytes()).hexdigest()

    def add_pixels(self, inputs: Tensor, targets: Tensor) -> None:
        """This works in place, so that a CUDA graph can repeat it."""
        by_column = inputs.view(torch.int32).sum(dim=(1, 2), dtype=torch.int32)
        target_bits = targets.view(torch.int32)
        by_class = target_bits * torch.arange(1, target_bits.shape[1] + 1, device=target_bits.device)
        sums = torch.cat([by_column.long(), by_class.sum(dim=1, keepdim=True)], dim=1)
        self.pixels.mul_(_MULTIPLIER).add_((sums * self._weights).sum())
