"""Hugging Face parquet: an image column of {bytes, path} and a column of class numbers."""

import copy
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dccbench.data.cache import file_stamp
from dccbench.data.classes import MAX_CLASSES, numbered
from dccbench.data.sources.shards import by_split, check_numbering
from dccbench.data.splits import EncodedSplit, Source
from dccbench.errors import InputError, one_line
from dccbench.spec.files import digest

# Parquet is read a row group at a time, so to train from it a split is held in memory.
MAX_MEMORY_BYTES = 16 * 2**30
LABEL_COLUMNS = ("fine_label", "label", "labels")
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
    def __init__(self, files: list[Path]) -> None:
        check_numbering(files)
        groups, labels, names = zip(*map(_read_shard, files), strict=True)
        self.class_names: tuple[str, ...] = names[0]
        for file, other in zip(files, names, strict=True):
            _check_same_classes(file, other, files[0], self.class_names)
        self.labels = np.concatenate(labels)
        if not len(self):
            raise InputError(f"{files[0]}: holds no rows. Download it again.")
        self.sequential_bytes = sum(file.stat().st_size for file in files)
        self._groups: list[_RowGroup] = [group for shard in groups for group in shard if group.rows]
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
        if self.sequential_bytes > MAX_MEMORY_BYTES:
            folder = self._groups[0].file.parent
            raise InputError(
                f"{folder}: training holds parquet in memory, up to {MAX_MEMORY_BYTES >> 30} GiB a split. "
                "Convert it once with `dccbench data pack PATH --out DIR`, and train from DIR."
            )
        loaded = copy.copy(self)
        loaded._in_memory = {number: group.read() for number, group in enumerate(self._groups)}
        return loaded


def open_parquet(root: Path, files: list[Path], with_train: bool) -> Source:
    train_files, held_out_files = by_split(root, files)
    held_out = ParquetSplit(held_out_files)
    train = ParquetSplit(train_files) if train_files and with_train else None
    splits = [held_out] if train is None else [train, held_out]
    if train is not None:
        _check_same_classes(held_out_files[0], held_out.class_names, train_files[0], train.class_names)
    highest = max(int(split.labels.max()) for split in splits)
    classes = held_out.class_names or numbered(min(highest + 1, MAX_CLASSES))
    for split in splits:
        for index in np.flatnonzero((split.labels < 0) | (split.labels >= len(classes)))[:1].tolist():
            raise InputError(
                f"{split.where(index)}: the label {split.labels[index]} is not one of the "
                f"{len(classes):,} classes. Use a fully labelled split."
            )
    return Source("parquet", classes, train, held_out, stored_order=classes)


def _check_same_classes(file: Path, names: tuple[str, ...], first: Path, expected: tuple[str, ...]) -> None:
    if names != expected:
        raise InputError(
            f"{file}: its class names differ from those in {first.name}. Use one data set's files."
        )


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as parquet:
            yield parquet
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{file}: not a whole parquet file ({one_line(error)}). Download it again."
        ) from None


def _read_shard(file: Path) -> tuple[list[_RowGroup], NDArray[np.int64], tuple[str, ...]]:
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        image_column, label_column = _columns(file, schema)
        labels = parquet.read([label_column], use_threads=False)[label_column]
        counts = [parquet.metadata.row_group(number).num_rows for number in range(parquet.num_row_groups)]
    if labels.null_count:
        row = pc.index(labels.is_null(), True).as_py()
        raise InputError(f"{file}, row {row}: {label_column} is empty. Use a fully labelled split.")
    starts = np.cumsum([0, *counts]).tolist()
    groups = [_RowGroup(file, n, starts[n], rows, image_column) for n, rows in enumerate(counts)]
    try:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = metadata.get("info", {}).get("features", {}).get(label_column, {}).get("names", ())
        return groups, np.asarray(labels, dtype=np.int64), tuple(map(str, names))
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"{file}: its Hugging Face metadata is damaged. Download it again.") from None


def _columns(file: Path, schema: pa.Schema) -> tuple[str, str]:
    images = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    labels = [n for n in LABEL_COLUMNS if n in schema.names and pa.types.is_integer(schema.field(n).type)]
    if len(images) != 1 or not labels:
        raise InputError(
            f"{file}: needs one image column of {{bytes, path}} and a whole-number column named "
            f"{' or '.join(LABEL_COLUMNS)}, but has {', '.join(schema.names)}."
        )
    return images[0], labels[0]
