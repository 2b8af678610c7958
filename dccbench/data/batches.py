"""Training and held-out batches, from the device's memory when the split is small."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import tee

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dccbench.data.augment import Augmenter, Normaliser
from dccbench.data.draws import Draws, draw
from dccbench.data.framing import Framing
from dccbench.data.loader import ImageRequest, load
from dccbench.data.splits import DecodedSplit, Split
from dccbench.runtime.hardware import upload
from dccbench.spec.budget import Budget

MAX_RESIDENT_BYTES = 2**30
# Augmentation takes as many launches whatever the batch's size, so resident images get it for several
# steps at once. The second limit bounds the memory that this takes.
MAX_STEPS_AT_ONCE = 16
MAX_PIXELS_AT_ONCE = 2**23


class _FramedImages:
    """One split's images at the training size. Both ways of serving them give the same pixels."""

    def __init__(self, split: Split, framing: Framing, device: torch.device, workers: int) -> None:
        self._split, self._framing, self._device, self._workers = split, framing, device, workers
        self.resident: Tensor | None = None
        if framing.min_area is None and len(split) * 3 * math.prod(framing.shape) <= MAX_RESIDENT_BYTES:
            self.resident = self._load_all()
        self.waited_s = 0.0

    def _load_all(self) -> Tensor:
        split, shape = self._split, self._framing.shape
        whole = self._framing.centre_share == 1
        if isinstance(split, DecodedSplit) and whole and split.pixels.shape[1:3] == shape:
            return torch.from_numpy(split.pixels).to(self._device).permute(0, 3, 1, 2).contiguous()
        (images,) = load(split, self._framing, [(np.arange(len(split)), None)], self._device, self._workers)
        return images

    def _note_wait(self, seconds: float) -> None:
        self.waited_s += seconds

    def serve(self, requests: Iterable[ImageRequest]) -> Generator[Tensor, None, None]:
        if self.resident is None:
            yield from load(
                self._split, self._framing, requests, self._device, self._workers, self._note_wait
            )
        else:
            yield from (self.resident[upload(indices, self._device)] for indices, _ in requests)

    def labels(self, indices: NDArray[np.int64]) -> Tensor:
        return upload(self._split.labels[indices], self._device)


@dataclass(frozen=True)
class Batch:
    """One rank's part of a step, and the draws behind the whole of it."""

    inputs: Tensor
    targets: Tensor
    draws: Draws


class TrainingBatches:
    def __init__(
        self, split: Split, class_count: int, budget: Budget, seed: int, device: torch.device, workers: int
    ) -> None:
        min_area = budget.crop_min_area if budget.crop == "random_resized" else None
        self._images = _FramedImages(split, Framing(budget.image_size, min_area=min_area), device, workers)
        self._augment = Augmenter(budget, class_count, device)
        self._budget, self._image_count, self._seed = budget, len(split), seed

    @property
    def waited_s(self) -> float:
        """The time spent so far waiting for images to be read. Resident images never add to it."""
        return self._images.waited_s

    def at_steps(self, steps: range, positions: NDArray[np.int64]) -> Generator[Batch, None, None]:
        """Yield these positions of each step's global batch."""
        fitting = MAX_PIXELS_AT_ONCE // (len(positions) * self._budget.image_size**2)
        at_once = max(1, min(fitting, MAX_STEPS_AT_ONCE)) if self._images.resident is not None else 1
        ahead, current = tee(
            self._draw(steps[start : start + at_once], positions) for start in range(0, len(steps), at_once)
        )
        with closing(self._images.serve(request for request, _, _ in ahead)) as served:
            for images, ((indices, _), own, whole) in zip(served, current, strict=True):
                augmented = self._augment(images, self._images.labels(indices), own)
                for (inputs, targets), draws in zip(augmented, whole, strict=True):
                    yield Batch(inputs, targets, draws)

    def _draw(
        self, steps: range, positions: NDArray[np.int64]
    ) -> tuple[ImageRequest, list[Draws], list[Draws]]:
        """Return one rank's images for these steps, its rows of their draws, and the whole draws."""
        whole = [draw(self._budget, self._image_count, self._seed, step) for step in steps]
        own = [draws.rows(positions) for draws in whole]
        request = np.concatenate([rows.indices for rows in own]), np.concatenate([rows.crops for rows in own])
        return request, own, whole


@dataclass(frozen=True)
class Preprocessing:
    """How a held-out image becomes a model's input."""

    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, budget: Budget) -> "Preprocessing":
        return cls(Framing(budget.image_size, budget.eval_crop), budget.mean, budget.std)


class HeldOutBatches:
    def __init__(
        self, split: Split, preprocessing: Preprocessing, device: torch.device, workers: int
    ) -> None:
        self._images = _FramedImages(split, preprocessing.framing, device, workers)
        self._normalise = Normaliser(preprocessing.mean, preprocessing.std, device)
        self._image_count = len(split)

    def __len__(self) -> int:
        return self._image_count

    def indices(self, batch_size: int, rank: int, rank_count: int) -> list[NDArray[np.int64]]:
        """Return the images in each batch that `share` yields. Each batch is an unbroken range."""
        every = np.split(np.arange(self._image_count), range(batch_size, self._image_count, batch_size))
        return every[rank::rank_count]

    def share(
        self, batch_size: int, rank: int, rank_count: int
    ) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Yield one rank's inputs and labels. Together the ranks see each image once, with no padding."""
        own = self.indices(batch_size, rank, rank_count)
        with closing(self._images.serve((indices, None) for indices in own)) as served:
            for images, indices in zip(served, own, strict=True):
                yield self._normalise(images), self._images.labels(indices)
