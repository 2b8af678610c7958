"""Find what makes a score mislead, in data that is read without error."""

import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dccbench.data.cache import Arrays, cached
from dccbench.data.content_order import content_key, files_stamp
from dccbench.data.sources.names import TEST, split_named_in
from dccbench.data.splits import EncodedSplit, Source
from dccbench.spec.files import digest

# The files that a run reads at most, for each of the two kinds of copy.
MAX_COMPARED_FILES = 5_000
# A held-out split may have this share of training images. CIFAR-100's has 0.001.
MAX_LEAKED_SHARE = 0.05
_CLASSES_SHOWN = 3

Numbers = NDArray[np.int64]


class Copies(NamedTuple):
    """What to say of exact copies. `is_leak` means that too many held-out images are training images."""

    leaked: str = ""
    is_leak: bool = False
    torn: str = ""


class _Rows:
    """Every image of a source in one numbering, with the training split first."""

    def __init__(self, source: Source) -> None:
        self.splits = list(source.splits.values())
        self.files = [split for split in self.splits if isinstance(split, EncodedSplit)]
        self.labels = np.concatenate([split.labels for split in self.splits])
        self.first_held_out = len(self.labels) - len(source.held_out)

    def _locate(self, row: int) -> tuple[int, int]:
        return (0, int(row)) if row < self.first_held_out else (-1, int(row) - self.first_held_out)

    def where(self, row: int) -> str:
        """Name an image from the folder that holds both splits, which keeps a line short."""
        split, index = self._locate(row)
        name, firsts = self.splits[split].where(index), [one.where(0) for one in self.splits]
        return name.removeprefix(f"{os.path.commonpath(firsts)}/") if self.first_held_out else name

    def encoded(self, row: int) -> bytes:
        split, index = self._locate(row)
        return self.files[split].encoded(index)


def find_copies(source: Source, pixel_keys: Numbers | None) -> Copies:
    """`pixel_keys` are equal for equal images, over all splits. Without them, a bounded sample is read."""
    rows = _Rows(source)
    if pixel_keys is not None:
        return _copies(rows, np.arange(len(pixel_keys)), pixel_keys, np.ones(2))
    if len(rows.files) < len(rows.splits):
        return Copies()
    found = cached("copies-across", digest(list(map(files_stamp, rows.files))), lambda: _compare_files(rows))
    return _copies(rows, found["rows"], found["keys"], found["shares_read"])


def leak_refusal(copies: Copies) -> str:
    return (
        f"{copies.leaked}, so a score would measure memory. Remove the copies; or remove the held-out split, "
        "and a share of the training images is held out instead."
    )


def flaws(source: Source, copies: Copies) -> list[str]:
    """Return one line for each kind of flaw."""
    duplicates = "; ".join(filter(None, (copies.leaked, copies.torn)))
    lines = [
        duplicates and f"Exact duplicates: {duplicates}.",
        _unscored_classes(source),
        *unused_splits(source),
    ]
    if source.has_spare_test and not source.unused:
        lines.append(
            "The validation split is the held-out one. Only a search's final runs use the test split."
        )
    return [line for line in lines if line]


def unused_splits(source: Source) -> list[str]:
    return [
        f"{path}: this split is not used"
        + " outside a search" * (source.has_spare_test and split_named_in(str(path)) == TEST)
        + ", as another is the held-out one. To score it, give eval "
        + ("this folder as --data." if path.is_dir() else "a folder that holds its files alone.")
        for path in source.unused
    ]


def _compare_files(rows: _Rows) -> Arrays:
    """Copies have one size, so few files need reading. A leak nearly always keeps its class, too."""
    sizes = np.concatenate([split.encoded_sizes() for split in rows.files])
    size_and_class = sizes * (rows.labels.max() + 1) + rows.labels
    held_out = (np.arange(len(sizes)) >= rows.first_held_out).astype(np.int64)
    suspects = [_suspects(size_and_class, held_out), _suspects(sizes, rows.labels)]
    chosen = np.union1d(*(found[:MAX_COMPARED_FILES] for found in suspects))
    return {
        "rows": chosen,
        "keys": np.array([content_key(rows.encoded(row)) for row in chosen], dtype=np.int64),
        "shares_read": np.array(
            [MAX_COMPARED_FILES / max(len(found), MAX_COMPARED_FILES) for found in suspects]
        ),
    }


def _suspects(keys: Numbers, sides: Numbers) -> Numbers:
    """Return the rows whose key is on several sides, key by key, so that the first are a fair sample."""
    found = np.flatnonzero(_on_several_sides(keys, sides))
    distinct, group = np.unique(keys[found], return_inverse=True)
    shuffled = np.random.default_rng(0).permutation(len(distinct))
    return found[np.argsort(shuffled[group], kind="stable")]


def _on_several_sides(keys: Numbers, sides: Numbers) -> NDArray[np.bool_]:
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return np.isin(group, group[sides != sides[first][group]])


def _copies(rows: _Rows, read: Numbers, keys: Numbers, shares_read: NDArray[np.float64]) -> Copies:
    """`shares_read` says how many of the possible copies `read` has: across the splits, and across labels."""
    labels, held_out = rows.labels[read], read >= rows.first_held_out

    def say(found: NDArray[np.bool_], total: int, what: str, fault: str, sides: NDArray[np.generic]) -> str:
        if not found.any():
            return ""
        one, count = int(found.argmax()), int(found.sum())
        other = ((keys == keys[one]) & (sides != sides[one])).argmax()
        percent = np.format_float_positional(100 * count / total, precision=2, fractional=False, trim="-")
        return (
            f"{'at least ' * bool(shares_read.min() < 1)}{count:,} of {total:,} {what} ({percent}%) {fault}, "
            f"such as {rows.where(read[one])} = {rows.where(read[other])}"
        )

    leaked, count = held_out & np.isin(keys, keys[~held_out]), len(rows.splits[-1])
    return Copies(
        say(leaked, count, "held-out images", "are also training images", held_out),
        bool(leaked.sum() / shares_read[0] > MAX_LEAKED_SHARE * count),
        say(
            _on_several_sides(keys, labels),
            len(rows.labels),
            "images",
            "have a copy under another label",
            labels,
        ),
    )


def _unscored_classes(source: Source) -> str | None:
    counts = np.bincount(source.held_out.labels, minlength=len(source.classes))
    names = [source.classes[label] for label in np.flatnonzero(counts == 0)]
    # Without a training split, a list of names may rightly cover more than the images do.
    if not names or source.train is None:
        return None
    shown = ", ".join(names[:_CLASSES_SHOWN]) + ", …" * (len(names) > _CLASSES_SHOWN)
    return f"No held-out image, and so no score, for {len(names):,} of {len(counts):,} classes: {shown}."
