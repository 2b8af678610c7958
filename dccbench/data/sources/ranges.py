"""Images that lie whole inside a few large files, read in place."""

import hashlib
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dccbench.data.cache import file_stamp
from dccbench.data.splits import EncodedSplit
from dccbench.spec.files import digest

# Opening a file is slow on a shared file system, but a process may often have only 1,024 open.
MAX_OPEN_FILES = 192


class _Files:
    """Positioned reads share no offset, so threads and forked workers can use the same descriptors."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self._open: dict[int, int] = {}
        weakref.finalize(self, _close_all, self._open)

    def __reduce__(self) -> tuple[type["_Files"], tuple[Sequence[Path]]]:
        return _Files, (self.paths,)

    def read(self, number: int, offset: int, size: int) -> bytes:
        if number in self._open:
            return os.pread(self._open[number], size, offset)
        descriptor = os.open(self.paths[number], os.O_RDONLY)
        kept = len(self._open) < MAX_OPEN_FILES and self._open.setdefault(number, descriptor) == descriptor
        try:
            return os.pread(descriptor, size, offset)
        finally:
            if not kept:
                os.close(descriptor)


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


def locate_values(values: pa.Array, file: pa.Buffer, number: int) -> NDArray[np.int64]:
    """Return rows of (`number`, offset, size) for a binary column of a mapped Arrow file."""
    if values.type not in (pa.binary(), pa.large_binary()):
        raise pa.ArrowInvalid("its images are not bytes")
    _, offsets, content = values.buffers()
    edges = np.frombuffer(offsets, np.int32 if values.type == pa.binary() else np.int64, len(values) + 1)
    start = content.address - file.address if content.size else 0
    if not 0 <= start < file.size:
        raise pa.ArrowInvalid("it is compressed")
    if edges[0] < 0 or edges[-1] > content.size or (np.diff(edges) < 0).any():
        raise pa.ArrowInvalid("its offsets are out of order")
    return np.stack(
        [np.full(len(values), number), start + edges[:-1].astype(np.int64), np.diff(edges)], axis=1
    )


class RangeSplit(EncodedSplit):
    """Each row of `ranges` is a file's number, an offset and a size. Rows are in the order of the files."""

    def __init__(self, files: Sequence[Path], ranges: NDArray[np.int64], labels: NDArray[np.int64]) -> None:
        self._files = _Files([file.absolute() for file in files])
        self._ranges = ranges
        self.labels = labels

    def where(self, index: int) -> str:
        number = self._ranges[index, 0]
        return f"{self._files.paths[number]}, row {index - np.searchsorted(self._ranges[:, 0], number)}"

    def encoded(self, index: int) -> bytes:
        number, offset, size = self._ranges[index].tolist()
        self.check_file_size(index, size)
        try:
            return self._files.read(number, offset, size)
        except OSError as error:
            raise self.unreadable(index, error.strerror) from None

    def encoded_sizes(self) -> NDArray[np.int64]:
        return self._ranges[:, 2]

    def stamp(self, rows: slice) -> str:
        ranges = self._ranges[rows]
        files = [self._files.paths[number] for number in np.unique(ranges[:, 0])]
        return digest([file_stamp(files), hashlib.sha256(ranges.tobytes()).hexdigest()])
