"""Decode every image of a source, and say what the source is."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dccbench.data.content_order import content_key
from dccbench.data.dataset import as_dataset, describe, divided, open_source
from dccbench.data.flaws import find_copies, flaws, leak_refusal
from dccbench.data.sources.parquet import MAX_MEMORY_BYTES
from dccbench.data.splits import EncodedSplit, Split
from dccbench.errors import InputError
from dccbench.records.privacy import storable
from dccbench.spec.run import DataSpec

# Threads stay this close together, so that a source is read nearly in stored order.
WINDOW_IMAGES = 256

# Called with the images done so far, and the total.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class DataCheck:
    """`spec.fingerprint` is empty where the data cannot be trained on as it is, and `obstacle` says why."""

    spec: DataSpec
    bad_files: list[str]
    obstacle: str | None
    warnings: list[str]
    # Why a run would refuse the data, where its held-out split leaks.
    leak: str | None


class _Seen(NamedTuple):
    file_bytes: int
    pixel_key: int


def check(location: str, workers: int, on_progress: OnProgress) -> DataCheck:
    source = open_source(location)
    splits = source.splits
    total, done = sum(map(len, splits.values())), 0
    file_bytes = dict.fromkeys(splits, 0)
    faults: dict[str, None] = {}  # an ordered set: a damaged part of a shard fails for each of its rows
    keys = np.arange(total)  # an image that cannot be read is a copy of no other
    with ThreadPoolExecutor(workers) as pool:
        for name, split in splits.items():
            for start in range(0, len(split), WINDOW_IMAGES):
                window = range(len(split))[start : start + WINDOW_IMAGES]
                for row, outcome in enumerate(pool.map(partial(_look_at, split), window), done):
                    if isinstance(outcome, str):
                        faults[outcome] = None
                    else:
                        file_bytes[name] += outcome.file_bytes
                        keys[row] = outcome.pixel_key
                done += len(window)
                on_progress(done, total)

    copies = find_copies(source, keys)
    warnings = list(map(storable, flaws(source, copies)))
    leak = storable(leak_refusal(copies)) if copies.is_leak else None
    if faults:
        obstacle = "it has bad files"
    elif leak:
        obstacle = "its held-out split is not held out"
    elif any(isinstance(s, EncodedSplit) and s.sequential_bytes > MAX_MEMORY_BYTES for s in splits.values()):
        obstacle = "parquet of this size needs `dccbench data pack` first"
    elif (parts := divided(location, source, lenient=True) if source.only_split else source).train is None:
        obstacle = "it has no train split, so it serves eval alone"
    else:
        return DataCheck(as_dataset(location, parts).spec, [], None, warnings, None)
    spec = describe(location, source, "", file_bytes.get("train"), file_bytes["held-out"])
    return DataCheck(spec, list(map(storable, faults)), obstacle, warnings, leak)


def _look_at(split: Split, index: int) -> _Seen | str:
    """Return what one image is, or why it cannot be read."""
    try:
        content = split.encoded(index) if isinstance(split, EncodedSplit) else b""
        image = split.decode(index, content) if isinstance(split, EncodedSplit) else split.image(index)
    except InputError as error:
        return str(error)
    return _Seen(len(content), content_key(image.tobytes()) ^ image.width)
