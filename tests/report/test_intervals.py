import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dccbench.report.inference import holm, judge, sampling_margin, with_intervals
from dccbench.spec.suite import load_suite


def judged(by_seed, family=0, images=10_000):
    """Each row of `by_seed` is one comparison's differences, and `family` gives its study."""
    seeds = pd.DataFrame([dict(enumerate(row)) for row in by_seed], index=range(len(by_seed)), dtype=float)
    frame = pd.DataFrame(
        {"difference": seeds.mean(axis=1), "std": seeds.std(axis=1), "seeds": seeds.count(axis=1)}
    )
    frame = frame.assign(margin=0.5, evaluated=images, family=family)
    return judge(with_intervals(frame, "difference", "std"), frame.family)


@given(st.integers(0, 10**6), st.integers(2, 12), st.floats(-3, 3))
def test_the_interval_and_p_value_are_scipys(seed, seeds, effect):
    first, second = np.random.default_rng(seed).normal([[60 + effect], [60]], 0.7, (2, seeds))
    expected = stats.ttest_rel(first, second)

    found = judged([first - second], images=10**12).iloc[0]

    assert (found.low, found.high, found.p) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )


def share_apart(seeds, images, seed_spread, effect=0.0, trials=4000):
    """Scores share each seed's luck, and are whole numbers of images."""
    rng = np.random.default_rng(0)
    scores = 60 + rng.normal(0, 1, (trials, 1, seeds)) + rng.normal(0, seed_spread, (trials, 2, seeds))
    scores = np.round((scores + np.array([[effect], [0]])) * images / 100) * 100 / images
    apart = scores[:, 0] - scores[:, 1]
    frame = pd.DataFrame(
        {"mean": apart.mean(1), "std": apart.std(1, ddof=1), "seeds": seeds, "evaluated": images}
    )
    found = with_intervals(frame, "mean", "std")
    return (found.low * found.high > 0).mean()


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_with_no_true_difference_one_interval_in_twenty_leaves_out_zero(seeds):
    assert share_apart(seeds, images=10_000, seed_spread=0.4) == pytest.approx(0.05, abs=0.012)


@pytest.mark.parametrize("seeds", [2, 3])
def test_ties_on_a_small_test_set_do_not_raise_that_rate(seeds):
    assert share_apart(seeds, images=360, seed_spread=0.25) < 0.05


def test_a_large_true_difference_is_found():
    assert share_apart(3, images=10_000, seed_spread=0.4, effect=4) > 0.99


def test_too_few_seeds_give_no_interval():
    found = judged([[30.0], []])

    assert found.difference[0] == 30
    assert found[["low", "high", "p", "adjusted_p", "seeds_needed"]].isna().all(axis=None)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5])
def test_with_no_true_difference_one_study_in_twenty_has_any_wrong_verdict(seeds, monkeypatch):
    monkeypatch.setattr("dccbench.report.inference.MOST_SEEDS", 7)  # finding the seeds needed takes longest
    suite, rng, studies = load_suite("ablation-nano"), np.random.default_rng(0), 2000
    weights = [[each.weights.get(model, 0) for model in suite.models] for each in suite.questions.contrasts]
    scores = rng.normal(0, 1, (studies, 1, seeds)) + rng.normal(0, 0.8, (studies, len(suite.models), seeds))

    found = judged((np.array(weights) @ scores).reshape(-1, seeds), np.repeat(range(studies), len(weights)))

    wrong = found.assign(adjusted=found.adjusted_verdict.isin(["better", "worse"]), alone=found.p < 0.05)
    shares = wrong.groupby("family")[["adjusted", "alone"]].any().mean()
    assert shares.adjusted == pytest.approx(0.05, abs=0.015)
    assert shares.alone > 0.3


def test_holm_steps_down_within_each_family_and_counts_what_is_not_tested():
    adjusted = holm(pd.Series([0.04, 0.01, 0.03, 0.9, 0.02, np.nan]), pd.Series([*"aaaabb"]))

    assert list(adjusted) == pytest.approx([0.09, 0.04, 0.09, 0.9, 0.04, np.nan], nan_ok=True)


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
    assert judged([by_seed]).adjusted_verdict[0] == verdict


@pytest.mark.parametrize(("mean", "settled"), [(1.0, "better"), (-0.1, "equal")])
def test_the_seeds_needed_settle_four_studies_in_five(mean, settled):
    needed = int(judged([[mean - 1, mean, mean + 1]]).seeds_needed[0])

    again = judged(np.random.default_rng(0).normal(mean, 1, (1500, needed)), family=range(1500))

    assert (again.adjusted_verdict == settled).mean() == pytest.approx(0.81, abs=0.035)


def test_only_comparisons_that_are_still_open_ask_for_more_seeds():
    alone, beside_settled, beside_open = (
        judged([[0, 1, 2], *others]).seeds_needed[0] for others in ([], [[9, 9.01, 9.02]] * 7, [[-9, 9]] * 7)
    )
    assert alone == beside_settled < beside_open


def test_the_sampling_margin_is_that_of_a_bootstrap_over_images():
    rng = np.random.default_rng(0)
    by_image = rng.choice([-100.0, 0, 100], size=2000, p=[0.08, 0.8, 0.12])
    low, high = stats.bootstrap([by_image], np.mean, n_resamples=3000, random_state=rng).confidence_interval

    assert sampling_margin(by_image) == pytest.approx((high - low) / 2, rel=0.05)
