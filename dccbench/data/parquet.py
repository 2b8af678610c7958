"""Hugging Face parquet: an image column of {bytes, path} and a column of class numbers."""

import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dccbench.data.splits import HELD_OUT_NAMES, EncodedSplit, Source, held_out_name, is_stray
from dccbench.errors import InputError, one_line

# Parquet has no cheap random access, so the encoded images are kept in memory.
MAX_BYTES = 16 * 2**30
MAX_CLASSES = 100_000
LABEL_COLUMNS = ("fine_label", "label", "labels")


class ParquetSplit(EncodedSplit):
    def __init__(self, files: list[Path]) -> None:
        _check_shards(files)
        shards = [_read_shard(file) for file in files]
        images, labels, names = zip(*shards, strict=True)
        self._files = files
        self._starts = np.cumsum([0, *map(len, labels)])
        self._images = pa.chunked_array(
            [chunk for column in images for chunk in column.chunks], pa.large_binary()
        )
        self.labels = np.concatenate(labels)
        self.class_names: tuple[str, ...] = names[0]
        for file, other in zip(files, names, strict=True):
            _check_same_classes(file, other, files[0], self.class_names)
        if not len(self):
            raise InputError(f"{files[0]}: holds no rows. Download it again.")

    def where(self, index: int) -> str:
        shard = int(np.searchsorted(self._starts, index, side="right")) - 1
        return f"{self._files[shard]}, row {index - self._starts[shard]}"

    def encoded(self, index: int) -> bytes:
        return bytes(self._images[index].as_buffer())

    def encoded_sizes(self) -> NDArray[np.int64]:
        return np.asarray(pc.binary_length(self._images), dtype=np.int64)


def parquet_files(root: Path) -> list[Path]:
    """Return the files at the shallowest level that has any; the Hub nests them up to two folders deep."""
    for pattern in ("*.parquet", "*/*.parquet", "*/*/*.parquet"):
        files = [file for file in root.glob(pattern) if not any(map(is_stray, file.relative_to(root).parts))]
        if files:
            return sorted(files)
    return []


def open_parquet(root: Path, files: list[Path]) -> Source:
    by_split = defaultdict(list)
    for file in files:
        words = re.split(r"[^a-z]+", str(file.relative_to(root)).lower())
        if splits := [word for word in words if word in ("train", *HELD_OUT_NAMES)]:
            by_split[splits[-1]].append(file)
    train_files, held_out_files = (by_split[name] for name in ("train", held_out_name(root, by_split)))
    if sum(file.stat().st_size for file in train_files + held_out_files) > MAX_BYTES:
        raise InputError(f"{root}: parquet is held in memory, up to 16 GiB. Use class folders for more.")
    train, held_out = ParquetSplit(train_files), ParquetSplit(held_out_files)
    _check_same_classes(held_out_files[0], held_out.class_names, train_files[0], train.class_names)
    classes = train.class_names or tuple(map(str, range(min(train.labels.max() + 1, MAX_CLASSES))))
    for split in (train, held_out):
        for index in np.flatnonzero((split.labels < 0) | (split.labels >= len(classes))):
            raise InputError(
                f"{split.where(int(index))}: the label {split.labels[index]} is not one of the "
                f"{len(classes)} training classes. Use a split that is fully labelled."
            )
    return Source("parquet", classes, train, held_out)


def _check_shards(files: list[Path]) -> None:
    if len({file.parent for file in files}) > 1:
        raise InputError(
            f"{files[0].parent} and {files[-1].parent} both hold this split. Point --data at one data set."
        )
    for file in files:
        numbered = re.search(r"-\d+-of-(\d+)", file.name)
        if numbered and int(numbered[1]) != len(files):
            raise InputError(
                f"{file}: one of {int(numbered[1])} shards, but the split has {len(files)} files. "
                "Download any that are missing, and remove any copies."
            )


def _check_same_classes(file: Path, names: tuple[str, ...], first: Path, expected: tuple[str, ...]) -> None:
    if names != expected:
        raise InputError(
            f"{file}: its class names differ from those in {first.name}. Use one data set's files."
        )


def _read_shard(file: Path) -> tuple[pa.ChunkedArray, NDArray[np.int64], tuple[str, ...]]:
    try:
        table = pq.ParquetFile(file).read()
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{file}: not a whole parquet file ({one_line(error)}). Download it again."
        ) from None
    schema = table.schema
    images = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    labels = [
        name for name in LABEL_COLUMNS if name in schema.names and pa.types.is_integer(table[name].type)
    ]
    if len(images) != 1 or not labels:
        raise InputError(
            f"{file}: needs one image column of {{bytes, path}} and a whole-number column named "
            f"{' or '.join(LABEL_COLUMNS)}, but has {', '.join(schema.names)}."
        )
    encoded = pc.struct_field(table[images[0]], "bytes").cast(pa.large_binary())
    for name, column in ((images[0], encoded), (labels[0], table[labels[0]])):
        if column.null_count:
            row = pc.index(column.is_null(), True).as_py()
            raise InputError(f"{file}, row {row}: {name} is empty. Every row needs image bytes and a label.")
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(labels[0], {}).get("names", ())
    return encoded, np.asarray(table[labels[0]], dtype=np.int64), tuple(map(str, names))
