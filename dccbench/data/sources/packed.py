"""What `data pack` writes: a manifest, and uncompressed Arrow IPC files of images and labels."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from dccbench.data.sources.names import TEST
from dccbench.data.sources.ranges import RangeSplit, locate_values
from dccbench.data.splits import OnlySplit, Source, Wanted
from dccbench.errors import InputError
from dccbench.records.formats import Record, Stored

log = logging.getLogger(__name__)

MANIFEST = "pack.json"
# The packer's lock. It stays behind when packing is interrupted.
UNFINISHED = "pack.unfinished"
SCHEMA = pa.schema([("image", pa.large_binary()), ("label", pa.int64())])

_AGAIN = "Copy it again, or pack the data into a new folder."


class Shard(Record):
    images: int = Field(ge=1)
    bytes: int


class Manifest(Stored):
    FILE_NAME = MANIFEST

    format_version: int = 2
    resized_to: int | None
    # The stamps let `data pack` tell whether it has already written this very source.
    source_stamp: str
    train: tuple[Shard, ...]
    held_out: tuple[Shard, ...] = Field(min_length=1)
    # The source's labelled test split, where the held-out one is its validation split.
    test: tuple[Shard, ...] = ()
    test_stamp: str | None = None
    classes: tuple[str, ...]
    stored_order: tuple[str, ...] | None = None
    only_split: OnlySplit | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Version 1 kept the stored order and the test split in files of their own."""
        manifest = super().read(folder)
        if manifest and manifest.format_version == 1:
            if order := _StoredOrder.read(folder):
                manifest = manifest.model_copy(update={"stored_order": order.classes})
            if test := _TestSplit.read(folder):
                manifest = manifest.model_copy(update={"test": test.shards, "test_stamp": test.source_stamp})
        return manifest


class _StoredOrder(Stored):
    FILE_NAME = "stored-order.json"

    classes: tuple[str, ...]


class _TestSplit(Stored):
    FILE_NAME = "test-split.json"

    source_stamp: str
    shards: tuple[Shard, ...]


def shard_path(root: Path, split_name: str, number: int) -> Path:
    return root / f"{split_name}-{number:05}.arrow"


def open_packed(root: Path, wanted: Wanted) -> Source:
    if not (manifest := Manifest.read(root)):
        if (root / UNFINISHED).exists():
            raise InputError(f"{root}: this pack is unfinished. Run the same `dccbench data pack` again.")
        raise InputError(f"{root / MANIFEST}: is missing. {_AGAIN}")
    if manifest.format_version == 1 and manifest.resized_to:
        log.warning(
            "%s was resized by a release that ignored EXIF orientation and the scale of 16-bit files, and no "
            "longer shows whether that mattered. Run the same `dccbench data pack` again to check it.",
            root,
        )
    count = len(manifest.classes)
    name, shards = (TEST, manifest.test) if manifest.test and wanted.test else ("held-out", manifest.held_out)
    return Source(
        "packed",
        manifest.classes,
        _open_split(root, "train", manifest.train, count) if wanted.train and manifest.train else None,
        _open_split(root, name, shards, count),
        manifest.resized_to,
        manifest.stored_order,
        has_spare_test=bool(manifest.test) and not wanted.test,
        only_split=manifest.only_split,
    )


def _open_split(root: Path, name: str, shards: Sequence[Shard], class_count: int) -> RangeSplit:
    files = [shard_path(root, name, number) for number in range(len(shards))]
    tables = []
    for number, (file, shard) in enumerate(zip(files, shards, strict=True)):
        try:
            if (size := file.stat().st_size) != shard.bytes:
                raise ValueError(f"it has {size:,} bytes, not {shard.bytes:,}")
            table = _locate_images(file, number)
            if len(table) != shard.images or not ((table[:, 3] >= 0) & (table[:, 3] < class_count)).all():
                raise ValueError(f"its rows are not those that {MANIFEST} describes")
        except (OSError, ValueError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise InputError(f"{file}: this shard is missing or damaged ({cause}). {_AGAIN}") from None
        tables.append(table)
    whole = np.concatenate(tables)
    return RangeSplit(files, whole[:, :3].copy(), whole[:, 3].copy())


def _locate_images(file: Path, number: int) -> NDArray[np.int64]:
    """Return rows of (`number`, offset, size, label), touching none of the images.

    The mapping is not kept: every page read through it would count as the process's own memory.
    """
    rows = []
    with pa.memory_map(os.fsencode(file)) as mapped:
        whole = mapped.read_buffer()
        reader = pa.ipc.open_file(whole)
        if not reader.schema.equals(SCHEMA):
            raise ValueError("it has other columns")
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            ranges = locate_values(batch["image"], whole, number)
            rows.append(np.column_stack([ranges, batch["label"].to_numpy()]))
    return np.concatenate(rows)
