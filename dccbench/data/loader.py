"""Decode and crop images on the host, in worker processes, and hand them over as uint8."""

import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dccbench.data.framing import Framing, evaluation_crop, random_resized_crop
from dccbench.data.splits import Split
from dccbench.errors import InputError
from dccbench.runtime.hardware import upload

# Workers share each batch, which bounds their memory and brings the first batch sooner.
CHUNK_IMAGES = 64
CHUNKS_AHEAD = 32

# Images to read, and the uniform draws for their crops.
ImageRequest = tuple[NDArray[np.int64], NDArray[np.float64] | None]


class _Reader(Dataset[tuple[Tensor | InputError, bool]]):
    def __init__(self, split: Split, framing: Framing) -> None:
        self._split = split
        self._framing = framing

    def __getitem__(self, chunk: tuple[ImageRequest, bool]) -> tuple[Tensor | InputError, bool]:
        (indices, crops), ends_batch = chunk
        split, framing = self._split, self._framing
        pixels = torch.empty(len(indices), *framing.shape, 3, dtype=torch.uint8)
        try:
            for row, index in enumerate(indices.tolist()):
                if framing.min_area is None or crops is None:
                    pixels[row] = evaluation_crop(split.image(index), framing)
                else:
                    pixels[row] = random_resized_crop(
                        split, index, framing.size, framing.min_area, crops[row]
                    )
        except InputError as error:
            # Raised in a worker, it would come back wrapped in a traceback.
            return error, ends_batch
        return pixels, ends_batch


def load(
    split: Split,
    framing: Framing,
    requests: Iterable[ImageRequest],
    device: torch.device,
    workers: int,
    on_wait: Callable[[float], None] = lambda seconds: None,
) -> Generator[Tensor, None, None]:
    """Yield one batch (B, 3, H, W) on the device for each request, in order.

    `on_wait` gets the seconds spent waiting for each chunk of pixels.
    """
    loader = DataLoader(
        _Reader(split, framing),
        sampler=_in_chunks(requests),
        batch_size=None,
        num_workers=workers,
        # Any other start would run the caller's script again, which need not have a main guard.
        multiprocessing_context="fork" if workers else None,
        prefetch_factor=max(2, CHUNKS_AHEAD // workers) if workers else None,
        pin_memory=device.type == "cuda",
        worker_init_fn=functools.partial(_start_worker, _exit_notice(os.getpid())) if workers else None,
        generator=torch.Generator(),
    )
    chunks, asked = [], time.monotonic()
    for pixels, ends_batch in loader:
        on_wait(time.monotonic() - asked)
        if isinstance(pixels, InputError):
            raise pixels
        chunks.append(upload(pixels, device))
        if ends_batch:
            yield torch.cat(chunks).permute(0, 3, 1, 2).contiguous()
            chunks.clear()
        asked = time.monotonic()


def _in_chunks(requests: Iterable[ImageRequest]) -> Iterator[tuple[ImageRequest, bool]]:
    for indices, crops in requests:
        for start in range(0, len(indices), CHUNK_IMAGES):
            rows = slice(start, start + CHUNK_IMAGES)
            yield (indices[rows], None if crops is None else crops[rows]), rows.stop >= len(indices)


@functools.cache
def _exit_notice(process_id: int) -> Connection:
    """Return a pipe that becomes readable when this process starts to exit.

    On exit, multiprocessing sends its children SIGTERM and waits for them, which would be for ever.
    """
    reader, writer = multiprocessing.Pipe(duplex=False)
    multiprocessing.util.Finalize(None, writer.send_bytes, [b"exit"], exitpriority=0)
    return reader


def _start_worker(exit_notice: Connection, worker: int) -> None:
    # SLURM and terminals signal every process, and a dead worker would stop the trainer before it saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)

    def exit_with_the_trainer() -> None:
        exit_notice.poll(None)
        os._exit(0)

    threading.Thread(target=exit_with_the_trainer, daemon=True).start()
