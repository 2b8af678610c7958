"""Refuse a study whose scores would be of images that its models have seen, or that its search has."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from dccbench.data.classes import WORDNET_ID
from dccbench.data.dataset import Dataset
from dccbench.data.flaws import find_copies, flaws, leak_refusal
from dccbench.errors import InputError
from dccbench.models.weights.same_network import run_beside
from dccbench.spec.run import CheckpointSpec, DataSpec, PretrainedSpec, RunSpec
from dccbench.study.init import Init

log = logging.getLogger(__name__)

_NO_VALIDATION = "Remove the validation split, and the search sets training images aside instead."


def check_data(data: Dataset, trial_data: Dataset | None, starts: Iterable[Init]) -> None:
    """Call this once for a study, and not in each of its jobs."""
    assert data.source
    if len(classes := data.spec.classes) == 1:
        raise InputError(
            f"{data.spec.name}: has one class, {classes[0]}, so any model scores 100. Check its labels."
        )
    copies = find_copies(data.source, data.pixel_keys)
    if copies.is_leak:
        raise InputError(f"{data.spec.name}: {leak_refusal(copies)}")
    if trial_data and trial_data.source:
        _check_own_validation(trial_data, data)
    elif trial_data:
        for start in starts:
            run = run_beside(start.weights) if isinstance(start.spec, CheckpointSpec) else None
            _check_unseen(run.spec if run else start.spec, trial_data.spec)
    if share := data.spec.held_out_share:
        log.info(
            "%s has no labelled held-out split, so a fixed %.0f%% of each class is held out: %s images.",
            data.spec.name,
            100 * share,
            f"{data.spec.held_out_images:,}",
        )
    for line in flaws(data.source, copies):
        log.warning("%s", line)


def _check_own_validation(trial: Dataset, final: Dataset) -> None:
    assert trial.source
    assert final.source
    if find_copies(trial.source, trial.pixel_keys).is_leak:
        raise InputError(
            f"{final.spec.name}: many of its validation images are training images. {_NO_VALIDATION}"
        )
    keys = [each.pixel_keys[len(each.train) :] for each in (final, trial) if each.pixel_keys is not None]
    against_test = replace(trial.source, train=final.source.held_out)
    if find_copies(against_test, np.concatenate(keys) if len(keys) == 2 else None).is_leak:
        raise InputError(
            f"{final.spec.name}: many of its validation images are test images, so the search would be tuned "
            f"on them. {_NO_VALIDATION}"
        )


def _check_unseen(start: RunSpec | CheckpointSpec | PretrainedSpec | None, trial: DataSpec) -> None:
    """The trial's validation images are a slice of its training split."""
    from_imagenet = all(map(WORDNET_ID.fullmatch, trial.classes))
    if isinstance(start, RunSpec):
        _check_unseen(start.init, trial)
        has_seen = start.data.fingerprint != trial.fingerprint and _may_hold_slice(start.data, trial)
    else:
        has_seen = isinstance(start, PretrainedSpec) and from_imagenet
    if start and has_seen:
        raise InputError(
            f"{start.name} was trained on the images of {trial.name} that the search would validate on. "
            "Give the data both a val and a test split, or fine-tune without a search."
        )


def _may_hold_slice(earlier: DataSpec, trial: DataSpec) -> bool:
    def count(data: DataSpec) -> int:
        return data.train_images + data.held_out_images * isinstance(data.validation, float)

    if all(map(WORDNET_ID.fullmatch, trial.classes)) and set(trial.classes) < set(earlier.classes):
        return True  # ImageNet's subsets take their images from it
    if earlier.train_fingerprint and earlier.resized_to == trial.resized_to:
        return earlier.train_fingerprint == trial.train_fingerprint
    return (earlier.classes, count(earlier)) == (trial.classes, count(trial))
