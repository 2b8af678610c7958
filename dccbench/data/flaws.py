"""Warn of what makes a score mislead, in data that is read without error."""

import hashlib
import logging
import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dccbench.data.cache import Arrays, cached
from dccbench.data.content_order import content_key
from dccbench.data.decode import is_sideways
from dccbench.data.sources.names import TEST, split_named_in
from dccbench.data.splits import EncodedSplit, Source
from dccbench.spec.files import digest

log = logging.getLogger(__name__)

# What a glance reads at most: files for each of the two kinds of copy, and files of a split for their tags.
MAX_COMPARED_FILES = 5_000
MAX_TAGS_READ = 1_000
_CLASSES_SHOWN = 3

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Contents:
    """Equal keys mean equal images. `whole` says that no copy can lie outside `rows`."""

    rows: Numbers
    keys: Numbers
    whole: bool = True


class Tags(NamedTuple):
    sideways: Numbers
    read: int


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


def glance(source: Source, pixel_keys: Numbers | None) -> list[str]:
    """Return the flaws that a bounded number of reads shows. `pixel_keys` covers every row, if given."""
    rows = _Rows(source)

    def read() -> Arrays:
        tagged = _spread(rows)
        found = {"tagged": tagged, "sideways": _sideways(rows, tagged)}
        return found | (_compare_files(rows) if pixel_keys is None else {})

    stamps = [split.stamp(slice(None)) for split in rows.files]
    found = cached("flaws", digest([stamps, hashlib.sha256(rows.labels.data).hexdigest()]), read)
    if pixel_keys is None:
        contents = Contents(found["rows"], found["keys"], bool(found["whole"]))
    else:
        contents = Contents(np.arange(len(pixel_keys)), pixel_keys)
    return flaws(source, contents, Tags(found["sideways"], len(found["tagged"])))


def flaws(source: Source, contents: Contents, tags: Tags) -> list[str]:
    """Return one line for each kind of flaw."""
    rows = _Rows(source)
    lines = [_copies(rows, contents), _unscored_classes(source), *unused_splits(source), _turned(rows, tags)]
    if len(source.classes) == 1:
        lines.append(
            f"The data has one class, {source.classes[0]}, so any model that is trained on it scores 100."
        )
    return [line for line in lines if line]


def warn_of_sideways_images(source: Source) -> None:
    rows = _Rows(source)
    tagged = _spread(rows)
    if line := _turned(rows, Tags(_sideways(rows, tagged), len(tagged))):
        log.warning("%s", line)


def unused_splits(source: Source) -> list[str]:
    return [
        f"{path}: this split is not used"
        + " outside a search" * (source.has_spare_test and split_named_in(str(path)) == TEST)
        + ", as another is the held-out one. To score it, give eval "
        + ("this folder as --data." if path.is_dir() else "a folder that holds its files alone.")
        for path in source.unused
    ]


def _spread(rows: _Rows) -> Numbers:
    """Return evenly spaced rows of each split that is stored as image files."""
    if not rows.files:
        return np.zeros(0, np.int64)
    starts = (0, rows.first_held_out)[-len(rows.files) :]
    return np.concatenate(
        [
            start + np.linspace(0, len(split), min(len(split), MAX_TAGS_READ), endpoint=False, dtype=np.int64)
            for start, split in zip(starts, rows.files, strict=True)
        ]
    )


def _sideways(rows: _Rows, among: Numbers) -> Numbers:
    return among[np.array([is_sideways(rows.encoded(row)) for row in among], dtype=np.bool_)]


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
        "whole": np.array(max(map(len, suspects)) <= MAX_COMPARED_FILES),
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


def _copies(rows: _Rows, contents: Contents) -> str | None:
    keys, labels = contents.keys, rows.labels[contents.rows]
    held_out = contents.rows >= rows.first_held_out
    at_least = "" if contents.whole else "at least "

    def example(found: NDArray[np.bool_], sides: NDArray[np.generic]) -> str:
        one = int(found.argmax())
        other = ((keys == keys[one]) & (sides != sides[one])).argmax()
        return f"such as {rows.where(contents.rows[one])} = {rows.where(contents.rows[other])}"

    parts = []
    if (leaked := held_out & np.isin(keys, keys[~held_out])).any():
        share = _share(int(leaked.sum()), len(rows.splits[-1]), "held-out images")
        parts.append(f"{at_least}{share} are also training images, {example(leaked, held_out)}")
    if (torn := _on_several_sides(keys, labels)).any():
        share = _share(int(torn.sum()), len(rows.labels), "images")
        parts.append(f"{at_least}{share} have a copy under another label, {example(torn, labels)}")
    return f"Exact duplicates: {'; '.join(parts)}." if parts else None


def _unscored_classes(source: Source) -> str | None:
    counts = np.bincount(source.held_out.labels, minlength=len(source.classes))
    names = [source.classes[label] for label in np.flatnonzero(counts == 0)]
    # Without a training split, a list of names may rightly cover more than the images do.
    if not names or source.train is None:
        return None
    shown = ", ".join(names[:_CLASSES_SHOWN]) + ", …" * (len(names) > _CLASSES_SHOWN)
    return f"No held-out image, and so no score, for {len(names):,} of {len(counts):,} classes: {shown}."


def _turned(rows: _Rows, tags: Tags) -> str | None:
    if not len(tags.sideways):
        return None
    what = "images" if tags.read == len(rows.labels) else "sampled images"
    return (
        f"{_share(len(tags.sideways), tags.read, what)} are stored sideways or flipped, with an EXIF "
        f"orientation tag, such as {rows.where(tags.sideways[0])}. As in timm, the model sees them as "
        "stored. `mogrify -auto-orient` turns files upright."
    )


def _share(count: int, total: int, what: str) -> str:
    percent = np.format_float_positional(100 * count / total, precision=2, fractional=False, trim="-")
    return f"{count:,} of {total:,} {what} ({percent}%)"
