from dataclasses import replace

import numpy as np
import pytest
import torch

from dccbench.data.batches import HeldOutBatches, Preprocessing, TrainingBatches
from dccbench.data.dataset import open_dataset
from dccbench.data.draws import rank_positions
from dccbench.data.fingerprint import BatchFingerprint
from dccbench.runtime.ranks import Ranks
from dccbench.spec.suite import load_suite
from tests.support import TINY

CPU = torch.device("cpu")
SIZE = 71
USUAL = (f"batch_size={SIZE}", "image_size=12", "random_erasing=0.5", "repeated_augmentation=2")


@pytest.fixture(scope="module")
def digits():
    return open_dataset("digits")


def budget(*settings):
    return load_suite(str(TINY), settings=[*USUAL, *settings]).budget


def batches(digits, *settings, workers=0, positions=None, steps=range(18, 22)):
    served = TrainingBatches(digits.train, 10, budget(*settings), 0, CPU, workers)
    return list(served.at_steps(steps, np.arange(SIZE) if positions is None else positions))


def assert_same(first, second):
    torch.testing.assert_close(
        *([(b.inputs, b.targets) for b in side] for side in (first, second)), rtol=0, atol=0
    )


def test_resident_and_streamed_images_are_the_same(digits, monkeypatch):
    resident = batches(digits)
    monkeypatch.setattr("dccbench.data.batches.MAX_RESIDENT_BYTES", 0)
    assert_same(resident, batches(digits, workers=2))


def test_augmenting_several_steps_at_once_changes_no_bit(digits, monkeypatch):
    together = batches(digits, steps=range(15, 33))
    monkeypatch.setattr("dccbench.data.batches.MAX_STEPS_AT_ONCE", 1)
    assert_same(together, batches(digits, steps=range(15, 33)))


def test_only_images_that_are_read_count_as_waiting(digits):
    for crop, waits in (("pad", False), ("random_resized", True)):
        served = TrainingBatches(digits.train, 10, budget(f"crop={crop}"), 0, CPU, 0)
        list(served.at_steps(range(2), np.arange(SIZE)))
        assert (served.waited_s > 0) == waits


def test_a_batch_does_not_depend_on_the_steps_before_it(digits):
    crop = "crop=random_resized"
    assert_same(batches(digits, crop)[2:], batches(digits, crop, steps=range(20, 22)))


@pytest.mark.parametrize("crop", ["pad", "random_resized"])
def test_ranks_together_hold_the_global_batch(digits, crop):
    whole = batches(digits, f"crop={crop}")
    for rank in range(3):
        own = rank_positions(SIZE, rank, 3)
        expected = [replace(batch, inputs=batch.inputs[own], targets=batch.targets[own]) for batch in whole]
        assert_same(batches(digits, f"crop={crop}", positions=own), expected)


@pytest.mark.parametrize(("batch_size", "rank_count"), [(128, 1), (7, 2), (128, 5)])
def test_ranks_together_score_each_held_out_image_once(digits, batch_size, rank_count):
    held_out = HeldOutBatches(digits.held_out, Preprocessing.of(budget()), CPU, 0)
    seen = [pair for rank in range(rank_count) for pair in held_out.share(batch_size, rank, rank_count)]
    inputs, labels = (torch.cat(part) for part in zip(*seen, strict=True))

    assert len(inputs) == len(inputs.unique(dim=0)) == 360
    assert sorted(labels.tolist()) == sorted(digits.held_out.labels)


def test_the_fingerprint_shows_any_change_to_the_batches(digits):
    def fingerprint(seen):
        running = BatchFingerprint("", np.arange(SIZE), 12, Ranks(CPU))
        for batch in seen:
            running.add_draws(batch.draws)
            running.add_pixels(batch.inputs, batch.targets)
        return running.draws, int(running.pixels)

    first, second, *_ = batches(digits)
    draws, pixels = fingerprint([first, second])
    nudged = second.inputs.clone()
    nudged[3, 1, 5, 5] += 1e-3

    assert fingerprint([first, second]) == (draws, pixels)
    assert not {draws, pixels} & set(fingerprint([second, first]))
    for change in (
        {"inputs": nudged},
        {"inputs": second.inputs.flip(3)},
        {"inputs": second.inputs.flip(0)},
        {"targets": second.targets.roll(1, 1)},
    ):
        assert fingerprint([first, replace(second, **change)])[1] != pixels
    assert fingerprint(batches(digits, "flip=0.1")[:2])[0] != draws
