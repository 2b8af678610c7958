"""Decode and crop images on the host, in worker processes, and hand them over as uint8."""

import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dccbench.data.crops import centre_crop, random_resized_crop
from dccbench.data.splits import Split
from dccbench.data.transfer import upload
from dccbench.errors import InputError

# Workers share each batch, which bounds their memory and brings the first batch sooner.
CHUNK_IMAGES = 64
CHUNKS_AHEAD = 32

# Images to read, and the uniform draws for their crops.
Request = tuple[NDArray[np.int64], NDArray[np.float64] | None]


@dataclass(frozen=True)
class Framing:
    """A centre crop of `centre_share`, or a random resized crop where `min_area` is set."""

    size: int
    centre_share: float = 1.0
    min_area: float | None = None


class _Reader(Dataset[tuple[Tensor | InputError, bool]]):
    def __init__(self, split: Split, framing: Framing) -> None:
        self._split = split
        self._framing = framing

    def __getitem__(self, chunk: tuple[Request, bool]) -> tuple[Tensor | InputError, bool]:
        (indices, crops), ends_batch = chunk
        framing = self._framing
        pixels = torch.empty(len(indices), 3, framing.size, framing.size, dtype=torch.uint8)
        try:
            for row, index in enumerate(indices.tolist()):
                image = self._split.image(index)
                if framing.min_area is None or crops is None:
                    image = centre_crop(image, framing.size, framing.centre_share)
                else:
                    image = random_resized_crop(image, framing.size, framing.min_area, crops[row])
                pixels.numpy()[row] = np.asarray(image).transpose(2, 0, 1)
        except InputError as error:
            # Raised in a worker, it would come back wrapped in a traceback.
            return error, ends_batch
        return pixels, ends_batch


def load(
    split: Split, framing: Framing, requests: Iterable[Request], device: torch.device, workers: int
) -> Generator[Tensor, None, None]:
    """Yield one batch (B, 3, S, S) on the device for each request, in order."""
    loader = DataLoader(
        _Reader(split, framing),
        sampler=_in_chunks(requests),
        batch_size=None,
        num_workers=workers,
        prefetch_factor=max(2, CHUNKS_AHEAD // workers) if workers else None,
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_signals_to_the_trainer,
        generator=torch.Generator(),
    )
    chunks = []
    for pixels, ends_batch in loader:
        if isinstance(pixels, InputError):
            raise pixels
        chunks.append(upload(pixels, device))
        if ends_batch:
            yield torch.cat(chunks)
            chunks.clear()


def _in_chunks(requests: Iterable[Request]) -> Iterator[tuple[Request, bool]]:
    for indices, crops in requests:
        for start in range(0, len(indices), CHUNK_IMAGES):
            rows = slice(start, start + CHUNK_IMAGES)
            yield (indices[rows], None if crops is None else crops[rows]), rows.stop >= len(indices)


def _leave_signals_to_the_trainer(worker: int) -> None:
    """SLURM and terminals signal every process, and a dead worker would stop the trainer before it saved."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
