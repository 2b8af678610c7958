"""Hugging Face's tables, parquet or Arrow: find the image and label columns, and read the labels."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dccbench.data.classes import MAX_CLASSES, classes_of_texts, numbered
from dccbench.data.sources.names import TEST
from dccbench.data.sources.shards import by_split, check_numbering
from dccbench.data.splits import Source, Split, Wanted
from dccbench.errors import InputError

_BY_PREFERENCE = (("fine_label", "label", "labels"), ("class", "category"))
LABEL_COLUMNS = tuple(name for names in _BY_PREFERENCE for name in names)


@dataclass(frozen=True)
class Labels:
    """A shard's label column. `numbers` index `names`, which are the column's own values if it `is_text`."""

    file: Path
    numbers: NDArray[np.int64]
    names: tuple[str, ...]
    is_text: bool

    @classmethod
    def read(cls, file: Path, schema: pa.Schema, name: str, column: pa.ChunkedArray) -> Self:
        is_text = _is_text(column.type)
        if is_text:
            column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
            column = pc.if_else(pc.equal(column, ""), None, column)
        if column.null_count:
            row = pc.index(column.is_null(), True).as_py()
            raise InputError(f"{file}, row {row}: {name} is empty. Use a fully labelled split.")
        if is_text:
            texts = column.unique()
            return cls(file, np.asarray(pc.index_in(column, texts), np.int64), tuple(texts.to_pylist()), True)
        try:
            metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            names = metadata.get("info", {}).get("features", {}).get(name, {}).get("names", ())
            return cls(file, np.asarray(column, dtype=np.int64), tuple(map(str, names)), False)
        except (AttributeError, TypeError, ValueError):
            raise InputError(f"{file}: its Hugging Face metadata is damaged. Download it again.") from None


def find_columns(file: Path, schema: pa.Schema) -> tuple[str, str]:
    """Return the names of the image column and of the label column. Class numbers come before text."""
    images = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    types = {field.name: field.type for field in schema}
    labels = [
        name
        for names in _BY_PREFERENCE
        for fits in (pa.types.is_integer, _is_text)
        for name in names
        if fits(types.get(name, pa.null()))
    ]
    if len(images) != 1:
        fault = "one image column of {bytes, path}, as Hugging Face's Image feature writes"
    elif not labels:
        fault = "a column of class numbers or names, one a row, called label"
    else:
        return images[0], labels[0]
    raise InputError(f"{file}: has the columns {', '.join(schema.names)}. Save it with {fault}.")


def _is_text(kind: pa.DataType) -> bool:
    values = kind.value_type if pa.types.is_dictionary(kind) else kind
    return values in (pa.string(), pa.large_string())


def open_tables(
    layout: str,
    root: Path,
    files: list[Path],
    wanted: Wanted,
    read_labels: Callable[[Path], Labels],
    open_split: Callable[[Sequence[Path], NDArray[np.int64]], Split],
) -> Source:
    def read(files: list[Path]) -> list[Labels]:
        check_numbering(files)
        return list(map(read_labels, files))

    shards = by_split(root, files, wanted, lambda file: bool((read_labels(file).numbers >= 0).any()))
    held_out = read(shards.held_out)
    # Text lists no classes, so only the training labels show one that has no held-out image.
    train = read(shards.train) if wanted.train or held_out[0].is_text else []
    classes, label_of = _classes(held_out + train)

    def split(parts: list[Labels]) -> Split:
        labels = np.concatenate([_numbers(part, label_of, len(classes)) for part in parts])
        if not len(labels):
            raise InputError(f"{parts[0].file}: holds no rows. Download it again.")
        return open_split([part.file for part in parts], labels)

    return Source(
        layout,
        classes,
        split(train) if train and wanted.train else None,
        split(held_out),
        stored_order=classes if not label_of or classes == numbered(len(classes)) else None,
        unused=tuple(shards.unused.values()),
        has_spare_test=TEST in shards.unused,
        only_split=shards.only_split,
    )


def _classes(parts: list[Labels]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the classes and, where the labels are text, each text's class."""
    first = parts[0]
    for part in parts:
        if part.is_text != first.is_text or not (part.is_text or part.names == first.names):
            raise InputError(
                f"{part.file}: its class names differ from those in {first.file.name}. "
                "Use one data set's files."
            )
    if first.is_text:
        return classes_of_texts(name for part in parts for name in part.names)
    highest = max(int(part.numbers.max(initial=-1)) for part in parts)
    return first.names or numbered(min(highest + 1, MAX_CLASSES)), {}


def _numbers(part: Labels, label_of: dict[str, int], class_count: int) -> NDArray[np.int64]:
    if part.is_text:
        return np.array([label_of[name] for name in part.names], dtype=np.int64)[part.numbers]
    for row in np.flatnonzero((part.numbers < 0) | (part.numbers >= class_count))[:1].tolist():
        raise InputError(
            f"{part.file}, row {row}: the label {part.numbers[row]} is not one of the "
            f"{class_count:,} classes. Use a fully labelled split."
        )
    return part.numbers
