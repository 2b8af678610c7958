"""Open what `--data` names, ready to train on or to score."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dccbench.data.cache import Arrays, cached
from dccbench.data.classes import with_sorted_classes
from dccbench.data.content_order import MAX_HASHED_FILES, OrderedSplit, in_content_order, set_aside
from dccbench.data.decode import Decoding, bits_used
from dccbench.data.sources.arrays import open_digits
from dccbench.data.sources.recognise import open_path
from dccbench.data.splits import MAX_SEQUENTIAL_BYTES, EncodedSplit, Source, Split, Wanted
from dccbench.errors import InputError
from dccbench.records.privacy import storable
from dccbench.spec.files import digest
from dccbench.spec.paper import StandardData, load_paper
from dccbench.spec.run import DataSpec
from dccbench.spec.suite import DIGITS

log = logging.getLogger(__name__)

# Of data that comes undivided. Changing it renames the runs on such data.
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Dataset:
    spec: DataSpec
    train: Split
    held_out: Split
    # For finding flaws: the data in stored order, and what fingerprinting learnt of its pixels.
    # A slice of the training split has neither: its flaws are those of the whole.
    source: Source | None = None
    pixel_keys: NDArray[np.int64] | None = None


def open_dataset(location: str) -> Dataset:
    return as_dataset(location, open_for_training(location))


def open_for_training(location: str) -> Source:
    source = open_source(location)
    return divided(location, source) if source.only_split else source


def open_held_out(location: str, trained_on: Sequence[DataSpec] = (), *, ordered: bool = True) -> Source:
    """Open the held-out split alone, as the runs that were `trained_on` such data would have had it."""
    source = open_source(location, with_train=False)
    if source.held_out.decoding.bits:  # the scale is the whole data set's, as it is in training
        source = replace(source, held_out=source.held_out.decoded_as(open_source(location).held_out.decoding))
    if source.has_spare_test and any(spec.scored_on_test for spec in trained_on):
        log.info("Using the test split of %s, as a search's final runs do.", location)
        source = open_test(location, source)
    if source.only_split:
        source = _without_training_images(location, source, trained_on)
    split = source.held_out
    # The runs' order is not worth gigabytes of memory.
    if ordered and not (isinstance(split, EncodedSplit) and split.sequential_bytes > MAX_SEQUENTIAL_BYTES):
        with naming_files(location):
            split = in_content_order(split).split
    return replace(source, held_out=split)


def _without_training_images(location: str, whole: Source, trained_on: Sequence[DataSpec]) -> Source:
    """Undivided data is all test images, unless it is a training split or one of the runs trained on it."""
    suspects = [spec for spec in trained_on if spec.held_out_share and set(spec.classes) & set(whole.classes)]
    if whole.only_split != "train" and not suspects:
        return whole
    source = divided(location, whole, lenient=whole.only_split != "train")
    own = ordered_train(location, source).fingerprint if suspects and source.train else None
    for spec in suspects:
        is_resized_copy = spec.resized_to != whole.resized_to and spec.classes == source.classes
        if spec.train_fingerprint != own and (spec.name == data_name(location) or is_resized_copy):
            raise InputError(
                f"{location}: seems to be an altered copy of the run's data, so its training images are "
                "unknown. Give the data as it was; or, if these are new images, put them under test/."
            )
    if whole.only_split != "train" and all(spec.train_fingerprint != own for spec in suspects):
        return whole
    log.info("Scoring the %.0f%% of %s that training holds out.", 100 * HELD_OUT_SHARE, location)
    return replace(source, train=None)


def open_source(location: str, *, with_train: bool = True, test: bool = False) -> Source:
    """Find the images and their labels, in stored order, and decide how they are decoded.

    With `test`, the test split is held out even where there is a validation split.
    """
    with naming_files(location):
        if location == DIGITS:
            return open_digits()
        source = with_sorted_classes(open_path(Path(location).expanduser(), Wanted(with_train, test)))
        if _has_imagenets_classes_and_count(source):
            decoding = Decoding(upright=False)  # as every published score has it
        else:
            decoding = Decoding(bits=max(map(_bits_used, source.splits.values())) or None)
    return source.with_each_split(lambda split: split.decoded_as(decoding))


def open_test(location: str, usual: Source) -> Source:
    """Hold out the spare test split instead, decoded as the `usual` splits are."""
    source = open_source(location, with_train=usual.train is not None, test=True)
    return source.with_each_split(lambda split: split.decoded_as(usual.held_out.decoding))


def _bits_used(split: Split) -> int:
    """Where a sample has a 16-bit file, every file is read. `decode` refuses one that the sample missed."""
    if not isinstance(split, EncodedSplit):
        return 0

    def of_each_file() -> Arrays:
        bits = list(map(bits_used, split.sample(MAX_HASHED_FILES)))
        if any(bits) and len(bits) < len(split):
            bits = list(map(bits_used, split.sample(len(split))))
        return {"bits": np.array([0, *bits])}

    return int(cached("bits", split.stamp(slice(None)), of_each_file)["bits"].max())


@functools.cache
def _imagenet() -> StandardData:
    return load_paper().protocols["imagenet"].data


def _has_imagenets_classes_and_count(source: Source) -> bool:
    found = digest(source.classes), len(source.held_out)
    return found == (_imagenet().class_names_digest, _imagenet().held_out_images)


def differences_from_imagenet_validation(source: Source) -> list[str]:
    """Return the checks of the standard ImageNet-1k's held-out split that this one fails."""
    split = source.held_out
    size = int(split.encoded_sizes().sum()) if isinstance(split, EncodedSplit) else None
    unchecked = {"train_images": 0, "train_bytes": None} | ({} if size else {"held_out_bytes": None})
    standard = _imagenet().model_copy(update=unchecked)
    found = standard.differences(describe("", replace(source, train=None), "", None, size))
    return found or ["its images are not the original files"] * (not size)


def divided(location: str, whole: Source, *, lenient: bool = False) -> Source:
    """Hold out a share of each class, chosen by content. If `lenient`, too few images are left whole."""
    with naming_files(location):
        ordered = in_content_order(whole.held_out)
        aside = set_aside(ordered, HELD_OUT_SHARE)
    if not aside.any():
        if lenient:
            return whole
        raise InputError(
            f"{location}: has no held-out split, and too few distinct images to make one. Add some."
        )
    train, held_out = (whole.held_out.subset(np.sort(ordered.order[side])) for side in (~aside, aside))
    parts = replace(whole, train=train, held_out=held_out, only_split=None, held_out_share=HELD_OUT_SHARE)
    return with_sorted_classes(parts)


def ordered_train(location: str, source: Source) -> OrderedSplit:
    if source.train is None:
        raise InputError(
            f"{location}: has no train split, so it serves eval alone. "
            "To train, point --data at a folder that holds train and val."
        )
    with naming_files(location):
        return in_content_order(source.train)


def as_dataset(location: str, source: Source, train: OrderedSplit | None = None) -> Dataset:
    """`train` is the source's training split, if that has been ordered already."""
    train = train or ordered_train(location, source)
    with naming_files(location):
        held_out = in_content_order(source.held_out)
    parts = [len(source.classes), train.fingerprint, held_out.fingerprint]
    fingerprint = digest([*parts, source.resized_to] if source.resized_to else parts)
    spec = describe(location, source, fingerprint, train.file_bytes, held_out.file_bytes)
    keys = [part.pixel_keys for part in (train, held_out) if part.pixel_keys is not None]
    return Dataset(
        spec.model_copy(update={"train_fingerprint": train.fingerprint}),
        train.split,
        held_out.split,
        source,
        np.concatenate(keys) if len(keys) == 2 else None,
    )


def data_name(location: str) -> str:
    """A number alone, as each severity of ImageNet-C has, is named with the folder above it."""
    if location == DIGITS:
        return DIGITS
    path = Path(location).expanduser().resolve()
    return storable(
        f"{path.parent.name}/{path.name}" if len(path.name) == 1 and path.name.isdigit() else path.name
    )


def describe(
    location: str, source: Source, fingerprint: str, train_bytes: int | None, held_out_bytes: int | None
) -> DataSpec:
    per_class = np.bincount(source.held_out.labels, minlength=len(source.classes))
    return DataSpec(
        name=data_name(location),
        layout=source.layout,
        classes=source.classes,
        train_images=0 if source.train is None else len(source.train),
        held_out_images=len(source.held_out),
        fingerprint=fingerprint,
        train_bytes=train_bytes,
        held_out_bytes=held_out_bytes,
        held_out_balanced=bool(per_class.min() == per_class.max()),
        resized_to=source.resized_to,
        held_out_share=source.held_out_share,
        bits=source.held_out.decoding.bits,
    )


@contextmanager
def naming_files(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or location!s}: {error.strerror}. Check the data there.") from None
