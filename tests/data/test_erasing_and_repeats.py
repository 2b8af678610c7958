"""Random erasing and repeated augmentation, against timm's."""

import hashlib
import random
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from timm.data.distributed_sampler import RepeatAugSampler
from timm.data.random_erasing import RandomErasing

from dccbench.data.augment import Augmenter
from dccbench.data.draws import draw
from dccbench.spec.budget import Budget
from dccbench.spec.suite import load_suite


def budget(batch_size, image_size=16, **keys):
    return Budget(image_size=image_size, batch_size=batch_size, steps=1, lr=1, **keys)


def erased(settings, step=0):
    """Return a batch of images that are all zeros once normalised, but for what was erased."""
    settings = settings.model_copy(update={"mean": (0.0,) * 3})
    count, side = settings.batch_size, settings.image_size
    images, labels = torch.zeros(count, 3, side, side, dtype=torch.uint8), torch.zeros(count)
    augment = Augmenter(settings, 2, torch.device("cpu"))
    [(inputs, _)] = augment(images, labels, [draw(settings, count, 0, step)])
    return inputs


def boxes(inputs):
    """Return the top, left, height and width of each image's noise, which must fill one box."""
    noisy = (inputs != 0).numpy()
    noisy = noisy[noisy.any(axis=(1, 2, 3))]
    down, across = noisy.any(axis=(1, 3)), noisy.any(axis=(1, 2))
    assert (noisy == (down[:, None, :, None] & across[:, None, None, :])).all()
    return np.stack([down.argmax(1), across.argmax(1), down.sum(1), across.sum(1)], axis=1)


@pytest.mark.parametrize("side", [4, 24])
def test_erased_boxes_are_distributed_as_timms(side):
    random.seed(0)
    torch.manual_seed(0)
    theirs = boxes(RandomErasing(0.75, mode="pixel", device="cpu")(torch.zeros(4000, 3, side, side)))
    ours = boxes(erased(budget(4000, side, random_erasing=0.75)))

    def measures(found):
        return np.column_stack([found, found[:, 2] * found[:, 3], found[:, 2] / found[:, 3]])

    assert len(ours) == pytest.approx(len(theirs), abs=120)
    assert stats.ks_2samp(measures(ours), measures(theirs)).pvalue.min() > 0.001
    for found in (ours, theirs):
        assert (found[:, :2].min(), (found[:, :2] + found[:, 2:]).max()) == (0, side)
        assert found[:, 2:].max() < side


def test_the_noise_is_standard_normal_and_differs_between_images_and_steps():
    settings = budget(8, 64, random_erasing=1)
    first, later = erased(settings), erased(settings, step=1)
    noise = torch.cat([first[0].flatten(), later[0].flatten()])

    assert stats.kstest(noise[noise != 0], "norm").pvalue > 0.001
    assert torch.equal(first, erased(settings))
    assert torch.isin(later[later != 0], first).float().mean() < 0.01
    shared = (first[1:] != 0) & (first[:-1] != 0)
    assert abs(np.corrcoef(first[1:][shared], first[:-1][shared])[0, 1]) < 0.1


def test_images_are_erased_before_they_are_mixed_as_in_deit():
    plain, mixing = budget(6, random_erasing=0.5), budget(6, random_erasing=0.5, mixup=5)
    share = draw(mixing, 6, 0, 0).mix.own_share
    torch.testing.assert_close(erased(mixing), share * erased(plain) + (1 - share) * erased(plain).flip(0))


def test_each_batch_repeats_the_images_that_timms_ranks_would_hold():
    samplers = [RepeatAugSampler(range(512), 4, rank, shuffle=False, num_repeats=3) for rank in range(4)]
    theirs = np.array([list(sampler) for sampler in samplers]).T.reshape(-1, 32)
    assert len(theirs) == budget(32, repeated_augmentation=3).steps_per_epoch(512)
    for first in (0, len(theirs)):
        steps = range(first, first + len(theirs))
        shuffled = np.concatenate([draw(budget(32), 512, 7, step).indices for step in steps])
        for step, places in zip(steps, theirs, strict=True):
            ours = draw(budget(32, repeated_augmentation=3), 512, 7, step).indices
            assert Counter(ours) == Counter(shuffled[places])


def test_an_images_copies_get_their_own_augmentation_and_partners():
    draws = draw(budget(300, repeated_augmentation=3, crop="random_resized"), 1000, 0, 0)
    assert len(np.unique(draws.crops, axis=0)) == 300
    assert len(set(zip(draws.indices, draws.indices[::-1], strict=True))) > 280


def test_the_other_draws_are_those_of_the_first_release():
    usual = load_suite("imagenet").budget
    draws = draw(usual, 5000, 3, 9)
    assert hashlib.sha256(draws.to_bytes()).hexdigest().startswith("ebce2d839cb66599")
    more = draw(usual.model_copy(update={"random_erasing": 0.25, "repeated_augmentation": 3}), 5000, 3, 9)
    assert more.mix == draws.mix
    for name in ("crops", "flips", "operations", "levels"):
        assert np.array_equal(getattr(more, name), getattr(draws, name))
    erasing = draw(usual.model_copy(update={"random_erasing": 0.25}), 5000, 3, 9)
    assert erasing.to_bytes() != draws.to_bytes()
