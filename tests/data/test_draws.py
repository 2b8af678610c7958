import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from timm.data import RandomResizedCropAndInterpolation

from dccbench.data.draws import Mix, draw, rank_positions
from dccbench.data.framing import random_box
from dccbench.data.randaugment import OPERATIONS, SKIP
from dccbench.spec.suite import load_suite


def budget(*settings):
    return load_suite("imagenet", settings=settings).budget


def epoch_order(seed, epoch):
    return np.concatenate(
        [draw(budget("batch_size=10"), 105, seed, 10 * epoch + step).indices for step in range(10)]
    )


def test_an_epoch_repeats_no_image_and_its_order_follows_seed_and_epoch():
    assert len(set(epoch_order(0, 0))) == 100
    torch.manual_seed(1)
    np.random.seed(1)
    assert np.array_equal(epoch_order(0, 1), epoch_order(0, 1))
    assert not np.array_equal(epoch_order(0, 0), epoch_order(0, 1))
    assert not np.array_equal(epoch_order(0, 1), epoch_order(1, 0))


def test_randaugment_is_drawn_as_the_policy_says():
    draws = draw(budget("batch_size=20000"), 20000, 0, 0)
    shares = np.bincount(draws.operations.ravel() - SKIP) / draws.operations.size

    assert draws.operations.shape[1] == 2
    np.testing.assert_allclose(shares, [0.5, *[0.5 / len(OPERATIONS)] * len(OPERATIONS)], rtol=0.1)
    assert np.median(abs(draws.levels)) == pytest.approx(0.9, abs=0.005)
    assert stats.iqr(abs(draws.levels), scale="normal") == pytest.approx(0.05, abs=0.005)
    assert abs(draws.levels).max() == 1
    assert [draws.flips.mean(), (draws.levels > 0).mean()] == pytest.approx([0.5, 0.5], abs=0.02)


def test_mixup_and_cutmix_have_even_odds_and_the_label_follows_the_box():
    small = budget("batch_size=2")
    mixes = [draw(small, 2, 0, step).mix for step in range(1000)]
    cut = [mix for mix in mixes if mix.box]

    assert len(cut) == pytest.approx(500, abs=50)
    assert (
        stats.kstest([mix.own_share for mix in mixes if not mix.box], stats.beta(0.8, 0.8).cdf).pvalue > 0.01
    )
    for mix in cut:
        own = np.ones((224, 224))
        own[slice(*mix.box[:2]), slice(*mix.box[2:])] = 0
        assert mix.own_share == pytest.approx(own.mean())


def test_either_kind_of_mixing_can_be_turned_off():
    def kinds(*settings):
        mixes = (draw(budget("batch_size=2", *settings), 2, 0, step).mix for step in range(20))
        return {"cutmix" if mix.box else "none" if mix == Mix() else "mixup" for mix in mixes}

    assert [kinds("mixup=0"), kinds("cutmix=0"), kinds("mixup=0", "cutmix=0")] == [
        {"cutmix"},
        {"mixup"},
        {"none"},
    ]


@pytest.mark.parametrize("size", [(500, 375), (40, 400)])
def test_random_boxes_are_distributed_as_timms(size):
    random.seed(0)
    image = Image.new("L", size)
    theirs = [
        RandomResizedCropAndInterpolation.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)
    ]
    boxes = (random_box(*size, 0.08, row) for row in draw(budget("batch_size=2000"), 2000, 0, 0).crops)
    ours = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]

    assert stats.ks_2samp(ours, theirs).pvalue.min() > 0.001


@given(rank_count=st.integers(1, 16), spare=st.integers(0, 40))
def test_ranks_split_the_batch_and_keep_mixing_partners_mirrored(rank_count, spare):
    size = 2 * rank_count + spare
    shares = [rank_positions(size, rank, rank_count) for rank in range(rank_count)]

    assert sorted(np.concatenate(shares)) == list(range(size))
    for own in shares:
        assert len(own) >= 1
        assert np.array_equal(own[::-1], size - 1 - own)
