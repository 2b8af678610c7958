"""The data of a search: trials are scored on validation images, and only final runs on test images."""

import hashlib
import math
from dataclasses import replace

import numpy as np

from dccbench.data.content_order import OrderedSplit, set_aside
from dccbench.data.dataset import (
    Dataset,
    as_dataset,
    describe,
    naming_files,
    open_for_training,
    open_test,
    ordered_train,
)
from dccbench.data.splits import EncodedSplit, Source
from dccbench.errors import InputError
from dccbench.spec.files import digest
from dccbench.spec.run import DataSpec


def open_for_search(location: str, share: float) -> tuple[Dataset, Dataset]:
    """Return what the trials use, and what the final runs use."""
    source = open_for_training(location)
    train = ordered_train(location, source)
    if source.has_spare_test:
        return _with_own_validation(location, source, train), _with_test(location, source, train)
    return _carved(location, source, train, share), as_dataset(location, source, train)


def reopen(location: str, spec: DataSpec) -> Dataset:
    """Open the splits that `spec` describes. The caller compares the fingerprints."""
    source = open_for_training(location)
    if spec.scored_on_test:
        return _with_test(location, source)
    if spec.validation is None:
        return as_dataset(location, source)
    if spec.validation == "own":
        return _with_own_validation(location, source)
    return _carved(location, source, ordered_train(location, source), spec.validation)


def _with_own_validation(location: str, source: Source, train: OrderedSplit | None = None) -> Dataset:
    dataset = as_dataset(location, replace(source, unused=()), train)
    # A trial must not share a folder with a run outside the search, though both see the same images.
    changes = {"validation": "own", "fingerprint": digest([dataset.spec.fingerprint, "own"])}
    return replace(dataset, spec=dataset.spec.model_copy(update=changes))


def _with_test(location: str, usual: Source, train: OrderedSplit | None = None) -> Dataset:
    dataset = as_dataset(location, replace(open_test(location, usual), unused=()), train)
    return replace(dataset, spec=dataset.spec.model_copy(update={"scored_on_test": True}))


def _carved(location: str, source: Source, train: OrderedSplit, share: float) -> Dataset:
    _check_share(location, share, len(train.split), len(source.classes))
    with naming_files(location):
        aside = set_aside(train, share)
    if not aside.any():
        raise InputError(
            f"{location}: its training images have too many exact copies to set any aside for validation. "
            "Remove the copies, or raise the share."
        )
    rest, validation = (train.split.subset(np.flatnonzero(side)) for side in (~aside, aside))
    fingerprint = digest(
        [train.fingerprint, source.resized_to, share, hashlib.sha256(aside.tobytes()).hexdigest()]
    )
    rest_bytes, validation_bytes = (
        int(split.encoded_sizes().sum()) if isinstance(split, EncodedSplit) else None
        for split in (rest, validation)
    )
    carved = replace(source, train=rest, held_out=validation)
    spec = describe(location, carved, fingerprint, rest_bytes, validation_bytes)
    changes = {"validation": share, "train_fingerprint": train.fingerprint}
    return Dataset(spec.model_copy(update=changes), rest, validation)


def _check_share(location: str, share: float, images: int, classes: int) -> None:
    aside = round(share * images)
    if min(aside, images - aside) >= classes:
        return
    least = math.ceil(10_000 * classes / images) / 10_000
    fix = f"Choose a share from {least:g} to {1 - least:g}." if least <= 0.5 else "Add training images."
    raise InputError(
        f"validation = {share:g} sets aside {aside:,} of the {images:,} training images in {location}, "
        f"but each side needs an image for each of the {classes:,} classes. {fix}"
    )
