"""Turn uint8 images into a model's input, on the device that trains."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dccbench.data.draws import Draws, Mix
from dccbench.data.randaugment import apply_operations
from dccbench.runtime.hardware import upload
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
        self._classes = torch.arange(class_count, device=device)
        self._normalise = Normaliser(budget.mean, budget.std, device)
        self._fill = self._normalise.mean.round()

    def __call__(
        self, images: Tensor, labels: Tensor, steps: Sequence[Draws]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each step's fp32 inputs (B, 3, S, S) and soft targets (B, classes).

        `images` and `labels` hold the steps' rows one after another, and are left as they were.
        """
        smoothing, count = self._budget.label_smoothing, len(steps)
        images = self._change_each_image(images, steps)
        for own_images, own_labels, draws in zip(
            images.chunk(count), labels.chunk(count), steps, strict=True
        ):
            one_hot = own_labels[:, None] == self._classes
            targets = one_hot * (1 - smoothing) + smoothing / len(self._classes)
            inputs = self._normalise(own_images)
            _erase(inputs, draws.erasures, draws.noise_seed)
            yield _mix(inputs, targets, draws.mix)

    def _change_each_image(self, images: Tensor, steps: Sequence[Draws]) -> Tensor:
        """No image here depends on another, so several steps can share each kernel and each upload."""
        budget = self._budget
        if budget.crop == "pad":
            images = _padded_crop(images, budget.crop_padding, np.concatenate([step.crops for step in steps]))
        if budget.flip:
            flips = upload(np.concatenate([step.flips for step in steps]), images.device)
            images = torch.where(flips.view(-1, 1, 1, 1), images.flip(3), images)
        operations = np.concatenate([step.operations for step in steps])
        levels = np.concatenate([step.levels for step in steps])
        for turn in range(budget.randaugment_ops):
            images = apply_operations(images, operations[:, turn], levels[:, turn], self._fill)
        return images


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


def _erase(inputs: Tensor, erasures: NDArray[np.int64], noise_seed: int) -> None:
    """Fill a box of normalised inputs (B, 3, S, S) with noise, in place, as timm's `pixel` mode does.

    Each image takes its own stretch of the step's noise. That is drawn on the host, since a device's
    generator would give other pixels on another device, or on another number of ranks.
    """
    if not len(erased := np.flatnonzero(erasures.any(axis=1))):
        return
    device, shape = inputs.device, inputs.shape[1:]
    noise = np.random.default_rng(noise_seed).standard_normal(2 * math.prod(shape), dtype=np.float32)
    table = upload(np.column_stack([erased, erasures[erased]]), device)
    rows, corners, shapes, places = table[:, 0], table[:, 1:3, None], table[:, 3:5, None], table[:, 5]
    from_corner = torch.arange(shape[-1], device=device) - corners
    down, across = ((from_corner >= 0) & (from_corner < shapes)).unbind(1)
    stretches = upload(noise, device).unfold(0, math.prod(shape), 1)[places].view(-1, *shape)
    inputs[rows] = torch.where(down[:, None, :, None] & across[:, None, None, :], stretches, inputs[rows])
