"""Decode every image of a source, and say what the source is."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from dccbench.data.dataset import as_dataset, describe, open_source
from dccbench.data.sources.parquet import MAX_MEMORY_BYTES
from dccbench.data.splits import EncodedSplit, Split
from dccbench.errors import InputError
from dccbench.spec.run import DataSpec

# Threads stay this close together, so that a source is read nearly in stored order.
WINDOW_IMAGES = 256

# Called with the images done so far, and the total.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Findings:
    """`spec.fingerprint` is empty where the data cannot be trained on as it is, and `obstacle` says why."""

    spec: DataSpec
    bad_files: list[str]
    obstacle: str | None


def check(location: str, workers: int, on_progress: OnProgress) -> Findings:
    source = open_source(location)
    splits = source.splits
    total, done = sum(map(len, splits.values())), 0
    file_bytes = dict.fromkeys(splits, 0)
    faults: dict[str, None] = {}  # an ordered set: a damaged part of a shard fails for each of its rows
    with ThreadPoolExecutor(workers) as pool:
        for name, split in splits.items():
            for start in range(0, len(split), WINDOW_IMAGES):
                window = range(len(split))[start : start + WINDOW_IMAGES]
                for outcome in pool.map(partial(_size_or_fault, split), window):
                    if isinstance(outcome, str):
                        faults[outcome] = None
                    else:
                        file_bytes[name] += outcome
                done += len(window)
                on_progress(done, total)

    if faults:
        obstacle = "it has bad files"
    elif source.train is None:
        obstacle = "it has no train split, so it serves eval alone"
    elif any(isinstance(s, EncodedSplit) and s.sequential_bytes > MAX_MEMORY_BYTES for s in splits.values()):
        obstacle = "parquet of this size needs `dccbench data pack` first"
    else:
        return Findings(as_dataset(location, source).spec, [], None)
    spec = describe(location, source, "", file_bytes.get("train"), file_bytes["held-out"])
    return Findings(spec, list(faults), obstacle)


def _size_or_fault(split: Split, index: int) -> int | str:
    if not isinstance(split, EncodedSplit):
        return 0
    try:
        content = split.encoded(index)
        split.decode(index, content)
    except InputError as error:
        return str(error)
    return len(content)
