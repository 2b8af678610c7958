import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dccbench.report.stats.intervals import paired_difference, sampling_margin

ONE_IN_10_000 = 0.01


@given(st.integers(0, 10**6), st.integers(2, 12), st.floats(-3, 3))
def test_the_interval_and_verdict_are_scipys(seed, seeds, effect):
    first, second = np.random.default_rng(seed).normal([[60 + effect], [60]], 0.7, (2, seeds))
    expected = stats.ttest_rel(first, second)

    found = paired_difference((first - second).tolist(), one_image=0)

    assert found.interval == pytest.approx(tuple(expected.confidence_interval(0.95)))
    separable = "better" if expected.statistic > 0 else "worse"
    assert found.verdict == (separable if expected.pvalue < 0.05 else "not separable")


def wrong_share(seeds, images, seed_spread, effect=0.0, trials=4000):
    """Scores share each seed's luck, and are whole numbers of images."""
    rng = np.random.default_rng(0)
    scores = 60 + rng.normal(0, 1, (trials, 1, seeds)) + rng.normal(0, seed_spread, (trials, 2, seeds))
    scores = np.round((scores + np.array([[effect], [0]])) * images / 100) * 100 / images
    right = "better" if effect else "not separable"
    return np.mean([paired_difference((a - b).tolist(), 100 / images).verdict != right for a, b in scores])


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_with_no_true_difference_one_verdict_in_twenty_is_wrong(seeds):
    assert wrong_share(seeds, images=10_000, seed_spread=0.4) == pytest.approx(0.05, abs=0.012)


@pytest.mark.parametrize("seeds", [2, 3])
def test_ties_on_a_small_test_set_do_not_raise_that_rate(seeds):
    assert wrong_share(seeds, images=360, seed_spread=0.25) < 0.05


def test_a_large_true_difference_is_found():
    assert wrong_share(3, images=10_000, seed_spread=0.4, effect=4) < 0.01


def test_too_few_seeds_give_no_interval():
    one, none = paired_difference([30.0], ONE_IN_10_000), paired_difference([], ONE_IN_10_000)

    assert (one.mean, one.interval, one.verdict) == (30, None, "not separable")
    assert (none.mean, none.interval, none.verdict) == (None, None, "not measured")


def test_the_sampling_margin_is_that_of_a_bootstrap_over_images():
    rng = np.random.default_rng(0)
    by_image = rng.choice([-100.0, 0, 100], size=2000, p=[0.08, 0.8, 0.12])
    low, high = stats.bootstrap([by_image], np.mean, n_resamples=3000, random_state=rng).confidence_interval

    assert sampling_margin(by_image) == pytest.approx((high - low) / 2, rel=0.05)
