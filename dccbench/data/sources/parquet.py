"""Hugging Face parquet: an image column of {bytes, path} and a label column."""

import copy
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dccbench.data.cache import file_stamp
from dccbench.data.sources.columns import Labels, find_columns, open_tables
from dccbench.data.sources.shards import damaged_shard
from dccbench.data.splits import EncodedSplit, Source, Wanted
from dccbench.errors import InputError, one_line
from dccbench.spec.files import digest

# Parquet is read a row group at a time, so to train from it a split is held in memory.
MAX_MEMORY_BYTES = 16 * 2**30
# Enough for threads that read in order to straddle a boundary.
_GROUPS_KEPT = 2
_READING = threading.Lock()


@dataclass(frozen=True)
class _RowGroup:
    file: Path
    number: int
    first_row: int
    rows: int
    image_column: str

    def read(self) -> pa.ChunkedArray:
        with _opened(self.file) as parquet:
            table = parquet.read_row_group(self.number, [f"{self.image_column}.bytes"], use_threads=False)
            return pc.struct_field(table[self.image_column], "bytes")


class ParquetSplit(EncodedSplit):
    def __init__(self, files: Sequence[Path], labels: NDArray[np.int64]) -> None:
        self.labels = labels
        self.sequential_bytes = sum(file.stat().st_size for file in files)
        self._groups = [group for file in files for group in _row_groups(file) if group.rows]
        self._starts = np.cumsum([0, *(group.rows for group in self._groups)])
        self._in_memory: dict[int, pa.ChunkedArray] = {}

    def _locate(self, index: int) -> tuple[int, int]:
        group = int(self._starts.searchsorted(index, side="right")) - 1
        return group, int(index - self._starts[group])

    def _images(self, group: int) -> pa.ChunkedArray:
        with _READING:
            if group not in self._in_memory:
                if len(self._in_memory) >= _GROUPS_KEPT:
                    del self._in_memory[next(iter(self._in_memory))]
                self._in_memory[group] = self._groups[group].read()
            return self._in_memory[group]

    def where(self, index: int) -> str:
        group, row = self._locate(index)
        return f"{self._groups[group].file}, row {self._groups[group].first_row + row}"

    def encoded(self, index: int) -> bytes:
        group, row = self._locate(index)
        content: bytes | None = self._images(group)[row].as_py()
        if content is None:
            raise self.unreadable(index, "the row holds no image bytes")
        self.check_file_size(index, len(content))
        return content

    def encoded_sizes(self) -> NDArray[np.int64]:
        sizes = [pc.binary_length(self._images(group)).fill_null(0) for group in range(len(self._groups))]
        return np.concatenate(sizes).astype(np.int64)

    def stamp(self, rows: slice) -> str:
        start, stop, _ = rows.indices(len(self))
        groups = self._groups[self._locate(start)[0] : self._locate(stop - 1)[0] + 1]
        return digest([file_stamp(sorted({group.file for group in groups})), start, stop])

    def with_random_access(self) -> "ParquetSplit":
        if not self.sequential_bytes:
            return self
        if self.sequential_bytes > MAX_MEMORY_BYTES:
            folder = self._groups[0].file.parent
            raise InputError(
                f"{folder}: training holds parquet in memory, up to {MAX_MEMORY_BYTES >> 30} GiB a split. "
                "Convert it once with `dccbench data pack PATH --out DIR`, and train from DIR."
            )
        loaded = copy.copy(self)
        loaded.sequential_bytes = 0
        loaded._in_memory = {number: group.read() for number, group in enumerate(self._groups)}
        return loaded


def open_parquet(root: Path, files: list[Path], wanted: Wanted) -> Source:
    return open_tables("parquet", root, files, wanted, _read_labels, ParquetSplit)


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Arrow takes a name that is not UTF-8 only as bytes.
        with pa.OSFile(os.fsencode(file)) as stream:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
    except (OSError, pa.ArrowException) as error:
        raise damaged_shard(file, "a whole parquet file", one_line(error)) from None


def _read_labels(file: Path) -> Labels:
    with _opened(file) as parquet:
        _, name = find_columns(file, parquet.schema_arrow)
        return Labels.read(file, parquet.schema_arrow, name, parquet.read([name], use_threads=False)[name])


def _row_groups(file: Path) -> list[_RowGroup]:
    with _opened(file) as parquet:
        image_column, _ = find_columns(file, parquet.schema_arrow)
        counts = [parquet.metadata.row_group(number).num_rows for number in range(parquet.num_row_groups)]
    starts = np.cumsum([0, *counts]).tolist()
    return [_RowGroup(file, n, starts[n], rows, image_column) for n, rows in enumerate(counts)]
