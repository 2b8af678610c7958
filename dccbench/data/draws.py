"""Every random choice behind a training batch, as a function of the seed and the step alone."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dccbench.data.crops import CROP_DRAWS
from dccbench.data.randaugment import MAX_MAGNITUDE, OPERATIONS, SKIP
from dccbench.spec.budget import Budget

_ORDER_STREAM, _AUGMENT_STREAM = 0, 1


@dataclass(frozen=True)
class Mix:
    """Image i is mixed with image B−1−i. It keeps `own_share` of its pixels, and of its label."""

    own_share: float = 1.0
    box: tuple[int, int, int, int] | None = None  # CutMix's top, bottom, left and right; None for Mixup


@dataclass(frozen=True)
class Draws:
    """Each array has one row for each image."""

    indices: NDArray[np.int64]
    crops: NDArray[np.float64]  # uniform in [0, 1)
    flips: NDArray[np.bool_]
    operations: NDArray[np.int64]
    levels: NDArray[np.float64]  # from −1 to 1: an operation's strength and direction
    mix: Mix

    def rows(self, positions: NDArray[np.int64]) -> "Draws":
        arrays = {name: value[positions] for name, value in vars(self).items() if name != "mix"}
        return replace(self, **arrays)

    def to_bytes(self) -> bytes:
        arrays = (self.indices, self.crops, self.flips, self.operations, self.levels)
        return b"".join(array.tobytes() for array in arrays) + repr(self.mix).encode()


def draw(budget: Budget, train_images: int, seed: int, step: int) -> Draws:
    size = budget.batch_size
    epoch, batch = divmod(step, budget.steps_per_epoch(train_images))
    rng = np.random.default_rng([seed, _AUGMENT_STREAM, step])
    shape = (size, budget.randaugment_ops)
    magnitudes = rng.normal(budget.randaugment_magnitude, budget.randaugment_std, shape).clip(
        0, MAX_MAGNITUDE
    )
    return Draws(
        indices=_epoch_order(train_images, seed, epoch)[batch * size : (batch + 1) * size],
        crops=rng.random((size, CROP_DRAWS[budget.crop])),
        flips=rng.random(size) < budget.flip,
        operations=np.where(rng.random(shape) < 0.5, rng.integers(len(OPERATIONS), size=shape), SKIP),
        levels=magnitudes / MAX_MAGNITUDE * np.where(rng.random(shape) < 0.5, -1, 1),
        mix=_draw_mix(budget, rng),
    )


def rank_positions(batch_size: int, rank: int, rank_count: int) -> NDArray[np.int64]:
    """Return one rank's rows of the global batch. Mixing partners stay together, still mirrored."""
    first = np.array_split(np.arange((batch_size + 1) // 2), rank_count)[rank]
    return np.union1d(first, batch_size - 1 - first)


# Two entries, because the loader draws ahead of the loop across the end of an epoch.
@functools.lru_cache(maxsize=2)
def _epoch_order(train_images: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(train_images)


def _draw_mix(budget: Budget, rng: np.random.Generator) -> Mix:
    if not budget.mixup and not budget.cutmix:
        return Mix()
    if not budget.cutmix or (budget.mixup and rng.random() < 0.5):
        return Mix(float(rng.beta(budget.mixup, budget.mixup)))
    side = budget.image_size
    reach = int(side * math.sqrt(1 - rng.beta(budget.cutmix, budget.cutmix))) // 2
    row, column = rng.integers(side, size=2).tolist()
    top, bottom = max(row - reach, 0), min(row + reach, side)
    left, right = max(column - reach, 0), min(column + reach, side)
    # The box may be cut off by the edge, so the label follows its true area.
    return Mix(1 - (bottom - top) * (right - left) / side**2, (top, bottom, left, right))
