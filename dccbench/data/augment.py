"""Turn uint8 images into a model's input, on the device that trains."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dccbench.data.draws import Draws, Mix
from dccbench.data.randaugment import apply_operations
from dccbench.data.transfer import upload
from dccbench.spec.budget import Budget


class Normaliser:
    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> None:
        self.mean = 255 * torch.tensor(mean, device=device).view(3, 1, 1)
        self._std = 255 * torch.tensor(std, device=device).view(3, 1, 1)

    def __call__(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self._std)


class Augmenter:
    def __init__(self, budget: Budget, class_count: int, device: torch.device) -> None:
        self._budget = budget
        self._class_count = class_count
        self._normalise = Normaliser(budget.mean, budget.std, device)
        self._fill = self._normalise.mean.round()

    def __call__(self, images: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Return fp32 inputs (B, 3, S, S) and soft targets (B, classes). `images` is left as it was."""
        budget = self._budget
        if budget.crop == "pad":
            images = _padded_crop(images, budget.crop_padding, draws.crops)
        if budget.flip:
            images = torch.where(upload(draws.flips, images.device).view(-1, 1, 1, 1), images.flip(3), images)
        for operations, levels in zip(draws.operations.T, draws.levels.T, strict=True):
            images = apply_operations(images, operations, levels, self._fill)
        one_hot = labels[:, None] == torch.arange(self._class_count, device=labels.device)
        targets = one_hot * (1 - budget.label_smoothing) + budget.label_smoothing / self._class_count
        return _mix(self._normalise(images), targets, draws.mix)


def _padded_crop(images: Tensor, padding: int, uniform: NDArray[np.float64]) -> Tensor:
    side = images.shape[-1]
    offsets = upload((uniform * (2 * padding + 1)).astype(np.int64), images.device)
    rows, columns = (offsets[:, :, None] + torch.arange(side, device=images.device)).unbind(1)
    padded = F.pad(images, [padding] * 4)
    strip = padded.gather(2, rows[:, None, :, None].expand(-1, 3, -1, padded.shape[3]))
    return strip.gather(3, columns[:, None, None, :].expand(-1, 3, side, -1))


def _mix(inputs: Tensor, targets: Tensor, mix: Mix) -> tuple[Tensor, Tensor]:
    def blend(batch: Tensor) -> Tensor:
        return batch * mix.own_share + batch.flip(0) * (1 - mix.own_share)

    if mix.own_share == 1:
        return inputs, targets
    if mix.box is None:
        return blend(inputs), blend(targets)
    top, bottom, left, right = mix.box
    inputs[..., top:bottom, left:right] = inputs[..., top:bottom, left:right].flip(0)
    return inputs, blend(targets)
