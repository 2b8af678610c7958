"""Every random choice behind a training batch, as a function of the seed and the step alone."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dccbench.data.framing import ATTEMPTS, CROP_DRAWS
from dccbench.data.randaugment import MAX_MAGNITUDE, OPERATIONS, SKIP
from dccbench.spec.budget import Budget

# A new kind of draw gets a new stream, which leaves the others as they were.
_ORDER_STREAM, _AUGMENT_STREAM, _ERASING_STREAM, _REPEATS_STREAM = range(4)
MIN_ERASED_AREA, MAX_ERASED_AREA, MIN_ERASED_ASPECT = 0.02, 1 / 3, 0.3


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
    erasures: NDArray[np.int64]  # zeros erase nothing, and there are no columns where erasing is off
    noise_seed: int

    def rows(self, positions: NDArray[np.int64]) -> "Draws":
        arrays: dict[str, Any] = {
            name: value[positions] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def to_bytes(self) -> bytes:
        arrays = (self.indices, self.crops, self.flips, self.operations, self.levels, self.erasures)
        return b"".join(array.tobytes() for array in arrays) + repr(self.mix).encode()


def draw(budget: Budget, train_images: int, seed: int, step: int) -> Draws:
    size = budget.batch_size
    rng = np.random.default_rng([seed, _AUGMENT_STREAM, step])
    shape = (size, budget.randaugment_ops)
    magnitudes = rng.normal(budget.randaugment_magnitude, budget.randaugment_std, shape).clip(
        0, MAX_MAGNITUDE
    )
    erasures, noise_seed = _draw_erasing(budget, seed, step)
    return Draws(
        indices=_indices(budget, train_images, seed, step),
        crops=rng.random((size, CROP_DRAWS[budget.crop])),
        flips=rng.random(size) < budget.flip,
        operations=np.where(rng.random(shape) < 0.5, rng.integers(len(OPERATIONS), size=shape), SKIP),
        levels=magnitudes / MAX_MAGNITUDE * np.where(rng.random(shape) < 0.5, -1, 1),
        mix=_draw_mix(budget, rng),
        erasures=erasures,
        noise_seed=noise_seed,
    )


def rank_positions(batch_size: int, rank: int, rank_count: int) -> NDArray[np.int64]:
    """Return one rank's rows of the global batch. Mixing partners stay together, still mirrored."""
    first = np.array_split(np.arange((batch_size + 1) // 2), rank_count)[rank]
    return np.union1d(first, batch_size - 1 - first)


def _indices(budget: Budget, train_images: int, seed: int, step: int) -> NDArray[np.int64]:
    """With repeated augmentation an epoch keeps its length, and so reaches only some of the images."""
    epoch, batch = divmod(step, budget.steps_per_epoch(train_images))
    places = batch * budget.batch_size + np.arange(budget.batch_size)
    if budget.repeated_augmentation > 1:
        # Side by side, an image's copies would all be mixed with the same partner.
        places = np.random.default_rng([seed, _REPEATS_STREAM, step]).permutation(places)
    return _epoch_order(train_images, seed, epoch)[places // budget.repeated_augmentation]


def _draw_erasing(budget: Budget, seed: int, step: int) -> tuple[NDArray[np.int64], int]:
    """Return each image's top, left, height, width and place in the noise, and the noise's seed."""
    count, side = budget.batch_size, budget.image_size
    if not budget.random_erasing:
        return np.zeros((count, 0), np.int64), 0
    rng = np.random.default_rng([seed, _ERASING_STREAM, step])
    areas = side**2 * rng.uniform(MIN_ERASED_AREA, MAX_ERASED_AREA, (count, ATTEMPTS))
    aspects = MIN_ERASED_ASPECT ** rng.uniform(-1, 1, (count, ATTEMPTS))
    shapes = np.rint(np.sqrt(np.stack([areas * aspects, areas / aspects], axis=2))).astype(np.int64)
    fits = shapes.max(axis=2) < side
    erased = (fits.any(axis=1) & (rng.random(count) < budget.random_erasing))[:, None]
    shapes = erased * shapes[np.arange(count), fits.argmax(axis=1)]
    corners, places = rng.integers(side - shapes + 1), rng.integers(3 * side**2, size=(count, 1))
    return np.where(erased, np.hstack([corners, shapes, places]), 0), int(rng.integers(2**63))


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
