import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dccbench.report.stats.intervals import paired_difference, sampling_margin
from dccbench.report.stats.verdicts import holm, judge
from dccbench.spec.suite import load_suite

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


def wrong_studies(weights, seeds, studies=1000):
    """The share with any verdict of a difference where there is none: adjusted, and from single intervals."""
    rng, wrong = np.random.default_rng(0), np.zeros(2)
    for _ in range(studies):
        scores = 60 + rng.normal(0, 1, seeds) + rng.normal(0, 0.8, (len(weights[0]), seeds))
        found = [paired_difference(each.tolist(), ONE_IN_10_000) for each in weights @ scores]
        judged = judge(found, [0.5] * len(found))
        wrong += [any(each.verdict in ("better", "worse") for each in kind) for kind in (judged, found)]
    return wrong / studies


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5])
def test_with_no_true_difference_one_study_in_twenty_has_any_wrong_verdict(seeds):
    suite = load_suite("ablation-nano")
    weights = [[each.weights.get(model, 0) for model in suite.models] for each in suite.questions.contrasts]

    adjusted, unadjusted = wrong_studies(np.array(weights), seeds)

    assert adjusted == pytest.approx(0.05, abs=0.015)
    assert unadjusted > 0.3


def test_holm_steps_down_and_never_reorders():
    assert holm({0: 0.04, 1: 0.01, 2: 0.03, 3: 0.9}) == pytest.approx({0: 0.09, 1: 0.04, 2: 0.09, 3: 0.9})


@pytest.mark.parametrize(
    ("by_seed", "verdict"),
    [
        ([], "not measured"),
        ([9], "too few seeds"),
        ([1, 2], "too few seeds"),
        ([9, 9.1], "better"),
        ([-1, 0, 2], "not separable"),
        ([-0.1, 0, 0.1], "equal"),
        ([0.2, 0.21, 0.22], "equal"),
        ([-2, -2.1, -2.2], "worse"),
    ],
)
def test_each_verdict(by_seed, verdict):
    assert judge([paired_difference(by_seed, ONE_IN_10_000)], [0.5])[0].verdict == verdict


@pytest.mark.parametrize("settled_others", [0, 7])
@pytest.mark.parametrize(("mean", "settled"), [(1.0, "better"), (-0.1, "equal")])
def test_the_seeds_needed_are_the_fewest_that_settle_the_same_mean_and_spread(mean, settled, settled_others):
    def judged(seeds):
        by_seed = mean + stats.zscore(np.arange(seeds), ddof=1)
        every = [by_seed.tolist(), [-9, 9], *[[9, 9.01, 9.02]] * settled_others]
        return judge([paired_difference(each, 0) for each in every], [0.5] * len(every))[0]

    needed = judged(3).seeds_needed

    assert (judged(needed - 1).verdict, judged(needed).verdict) == ("not separable", settled)
    assert judged(3).p == pytest.approx(stats.ttest_1samp([mean - 1, mean, mean + 1], 0).pvalue)


def test_the_sampling_margin_is_that_of_a_bootstrap_over_images():
    rng = np.random.default_rng(0)
    by_image = rng.choice([-100.0, 0, 100], size=2000, p=[0.08, 0.8, 0.12])
    low, high = stats.bootstrap([by_image], np.mean, n_resamples=3000, random_state=rng).confidence_interval

    assert sampling_margin(by_image) == pytest.approx((high - low) / 2, rel=0.05)
