"""Open what `--data` names, ready to train on or to score."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dccbench.data.classes import with_sorted_classes
from dccbench.data.content_order import MAX_DECODED_BYTES, OrderedSplit, in_content_order
from dccbench.data.digits import open_digits
from dccbench.data.flaws import glance, warn_of_sideways_images
from dccbench.data.sources.recognise import open_path
from dccbench.data.splits import EncodedSplit, Source, Split, Wanted
from dccbench.errors import InputError
from dccbench.records.formats import storable
from dccbench.spec.files import digest
from dccbench.spec.run import DataSpec
from dccbench.spec.suite import DIGITS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    spec: DataSpec
    train: Split
    held_out: Split
    # For `warn_of_flaws`: the data in stored order, and what fingerprinting learnt of its pixels.
    # A slice of the training split has neither: its flaws are those of the whole.
    source: Source | None = None
    pixel_keys: NDArray[np.int64] | None = None


def open_dataset(location: str) -> Dataset:
    return as_dataset(location, open_source(location))


def warn_of_flaws(dataset: Dataset) -> None:
    """Call this once for a study, and not in each of its jobs."""
    # Every rank plans, and only the first speaks.
    if dataset.source is None or not log.isEnabledFor(logging.WARNING):
        return
    for line in glance(dataset.source, dataset.pixel_keys):
        log.warning("%s", line)


def open_held_out(location: str, *, test: bool = False) -> Source:
    """Open the held-out split alone, in the order in which a run scores it.

    With `test`, that is a labelled test split where one lies beside the validation split.
    """
    source = open_source(location, with_train=False)
    if test and source.has_spare_test:
        log.info("Using the test split of %s, as a search's final runs do.", location)
        source = open_source(location, with_train=False, test=True)
    warn_of_sideways_images(source)
    split = source.held_out
    if isinstance(split, EncodedSplit) and split.sequential_bytes > MAX_DECODED_BYTES:
        return source  # that order is not worth gigabytes of memory
    with naming_files(location):
        return replace(source, held_out=in_content_order(split).split)


def open_source(location: str, *, with_train: bool = True, test: bool = False) -> Source:
    """Find the images and their labels, in stored order. No image is decoded.

    With `test`, the test split is held out even where there is a validation split.
    """
    with naming_files(location):
        if location == DIGITS:
            return with_sorted_classes(open_digits())
        return with_sorted_classes(open_path(Path(location).expanduser(), Wanted(with_train, test)))


def training_split(location: str, source: Source) -> Split:
    if source.train is None:
        raise InputError(
            f"{location}: has no train split, so it serves eval alone. "
            "To train, point --data at a folder that holds train and val."
        )
    return source.train


def as_dataset(location: str, source: Source, train: OrderedSplit | None = None) -> Dataset:
    """`train` is the source's training split, if that has been ordered already."""
    with naming_files(location):
        train = train or in_content_order(training_split(location, source))
        held_out = in_content_order(source.held_out)
    parts = [len(source.classes), train.fingerprint, held_out.fingerprint]
    fingerprint = digest([*parts, source.resized_to] if source.resized_to else parts)
    spec = describe(location, source, fingerprint, train.file_bytes, held_out.file_bytes)
    keys = [part.pixel_keys for part in (train, held_out) if part.pixel_keys is not None]
    return Dataset(
        spec, train.split, held_out.split, source, np.concatenate(keys) if len(keys) == 2 else None
    )


def describe(
    location: str, source: Source, fingerprint: str, train_bytes: int | None, held_out_bytes: int | None
) -> DataSpec:
    per_class = np.bincount(source.held_out.labels, minlength=len(source.classes))
    return DataSpec(
        name=DIGITS if location == DIGITS else storable(Path(location).resolve().name),
        layout=source.layout,
        classes=source.classes,
        train_images=0 if source.train is None else len(source.train),
        held_out_images=len(source.held_out),
        fingerprint=fingerprint,
        train_bytes=train_bytes,
        held_out_bytes=held_out_bytes,
        held_out_balanced=bool(per_class.min() == per_class.max()),
        resized_to=source.resized_to,
    )


@contextmanager
def naming_files(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or location!s}: {error.strerror}. Check the data there.") from None
