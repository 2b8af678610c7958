"""Random erasing, as timm's `pixel` mode: one box of an image becomes Gaussian noise."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dccbench.data.framing import ATTEMPTS
from dccbench.runtime.hardware import upload

MIN_AREA, MAX_AREA = 0.02, 1 / 3
MIN_ASPECT = 0.3


def draw_erasures(count: int, side: int, chance: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return each image's top, left, height, width and place in the noise. Zeros erase nothing."""
    areas = side**2 * rng.uniform(MIN_AREA, MAX_AREA, (count, ATTEMPTS))
    aspects = MIN_ASPECT ** rng.uniform(-1, 1, (count, ATTEMPTS))
    shapes = np.rint(np.sqrt(np.stack([areas * aspects, areas / aspects], axis=2))).astype(np.int64)
    fits = shapes.max(axis=2) < side
    erased = (fits.any(axis=1) & (rng.random(count) < chance))[:, None]
    shapes = erased * shapes[np.arange(count), fits.argmax(axis=1)]
    corners, places = rng.integers(side - shapes + 1), rng.integers(3 * side**2, size=(count, 1))
    return np.where(erased, np.hstack([corners, shapes, places]), 0)


def erase(inputs: Tensor, erasures: NDArray[np.int64], noise_seed: int) -> None:
    """Change normalised inputs (B, 3, S, S) in place.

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
