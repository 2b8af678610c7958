"""Hugging Face's Arrow streams, as `save_to_disk` writes them, read in place."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dccbench.data.sources.columns import Labels, find_columns, open_tables
from dccbench.data.sources.ranges import RangeSplit, locate_values
from dccbench.data.sources.shards import damaged_shard
from dccbench.data.splits import Source, Wanted
from dccbench.errors import one_line

# Arrow itself takes a stream that is cut between two batches for a whole one.
_END_MARK = b"\xff\xff\xff\xff\0\0\0\0"


def open_arrow(root: Path, files: list[Path], wanted: Wanted) -> Source:
    # `map` and `filter` leave their results beside the data.
    files = [file for file in files if not file.name.startswith("cache-")]
    return open_tables("arrow", root, files, wanted, _read_labels, _open_split)


@contextmanager
def _mapped(file: Path) -> Iterator[tuple[pa.Buffer, pa.Table]]:
    """Yield the file and its table, which points into it. No image is read."""
    try:
        with pa.memory_map(os.fsencode(file)) as mapped:
            whole = mapped.read_buffer()
            if whole.size < len(_END_MARK) or whole[-len(_END_MARK) :].to_pybytes() != _END_MARK:
                raise damaged_shard(file, "a whole Arrow stream", "it has no end mark")
            yield whole, pa.ipc.open_stream(whole).read_all()
    except (OSError, pa.ArrowException) as error:
        raise damaged_shard(file, "a whole Arrow stream", one_line(error)) from None


def _read_labels(file: Path) -> Labels:
    with _mapped(file) as (_, table):
        _, name = find_columns(file, table.schema)
        return Labels.read(file, table.schema, name, table[name])


def _open_split(files: Sequence[Path], labels: NDArray[np.int64]) -> RangeSplit:
    ranges = []
    for number, file in enumerate(files):
        with _mapped(file) as (whole, table):
            name, _ = find_columns(file, table.schema)
            ranges += [
                locate_values(part.field("bytes"), whole, number) for part in table[name].chunks if len(part)
            ]
    return RangeSplit(files, np.concatenate(ranges), labels)
