"""What `data pack` writes: a manifest, and uncompressed Arrow IPC files of images and labels."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from dccbench.data.sources.label_files import read_text
from dccbench.data.sources.names import TEST
from dccbench.data.sources.ranges import RangeSplit, locate_values
from dccbench.data.splits import Source, Wanted
from dccbench.errors import InputError, one_line
from dccbench.spec.files import Items, Spec, validate

PACK_VERSION = 1
MANIFEST = "pack.json"
# Files of their own, so that a release which does not know them still reads the pack.
STORED_ORDER = "stored-order.json"
TEST_SPLIT = "test-split.json"
# The packer's lock. It stays behind when packing is interrupted.
UNFINISHED = "pack.unfinished"
SCHEMA = pa.schema([("image", pa.large_binary()), ("label", pa.int64())])

_AGAIN = "Copy it again, or pack the data into a new folder."
_Part = TypeVar("_Part", bound=Spec)


class Shard(Spec):
    images: Annotated[int, Field(ge=1)]
    bytes: int


class Manifest(Spec):
    format_version: int = PACK_VERSION
    resized_to: int | None
    # Lets `data pack` tell whether it has already written this very source. No fingerprint uses it.
    source_stamp: str
    train: Items[Shard]
    held_out: Annotated[Items[Shard], Field(min_length=1)]
    classes: Items[str]


class StoredOrder(Spec):
    """The source's own numbering of its classes, where it has one."""

    format_version: int = PACK_VERSION
    classes: Items[str]


class SpareTest(Spec):
    """The source's labelled test split, where the held-out one is its validation split."""

    format_version: int = PACK_VERSION
    source_stamp: str
    shards: Annotated[Items[Shard], Field(min_length=1)]


def shard_path(root: Path, split_name: str, number: int) -> Path:
    return root / f"{split_name}-{number:05}.arrow"


def read_manifest(root: Path) -> Manifest:
    if not (root / MANIFEST).exists():
        if (root / UNFINISHED).exists():
            raise InputError(f"{root}: this pack is unfinished. Run the same `dccbench data pack` again.")
        raise InputError(f"{root / MANIFEST}: is missing. {_AGAIN}")
    return _read(Manifest, root / MANIFEST)


def read_spare_test(root: Path) -> SpareTest | None:
    if (root / TEST_SPLIT).exists():
        return _read(SpareTest, root / TEST_SPLIT)
    return None


def _read(kind: type[_Part], path: Path) -> _Part:
    try:
        values = json.loads(read_text(path))
        version = values["format_version"]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a pack's manifest ({one_line(error)}). {_AGAIN}") from None
    if version != PACK_VERSION:
        raise InputError(
            f"{path}: is version {version}; this release reads {PACK_VERSION}. Upgrade dccbench."
        )
    return validate(kind, values, path)


def open_packed(root: Path, wanted: Wanted) -> Source:
    manifest = read_manifest(root)
    class_count = len(manifest.classes)
    train = (
        _open_split(root, "train", manifest.train, class_count) if wanted.train and manifest.train else None
    )
    spare = read_spare_test(root)
    if spare and wanted.test:
        held_out, spare = _open_split(root, TEST, spare.shards, class_count), None
    else:
        held_out = _open_split(root, "held-out", manifest.held_out, class_count)
    order = _read(StoredOrder, root / STORED_ORDER).classes if (root / STORED_ORDER).exists() else None
    return Source(
        "packed", manifest.classes, train, held_out, manifest.resized_to, order, has_spare_test=bool(spare)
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
