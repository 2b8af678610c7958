import math

import numpy as np
import pytest
from scipy import optimize, stats

from dccbench.report.scaling.growth import LAWS, fit_growth, last_crossover

TOKENS = [3136, 6400, 12544, 25600, 50176]


def noisy(law, seed, noise=0.03):
    return np.array([law(n) for n in TOKENS]) * np.random.default_rng(seed).lognormal(0, noise, len(TOKENS))


def test_the_exponent_and_its_interval_are_scipys():
    costs = noisy(lambda n: n**1.3, seed=0, noise=0.2)
    line = stats.linregress(np.log(TOKENS), np.log(costs))
    interval = stats.t.interval(0.95, len(TOKENS) - 2, loc=line.slope, scale=line.stderr)

    growth = fit_growth(TOKENS, costs)

    assert (growth.exponent, growth.low, growth.high) == pytest.approx((line.slope, *interval))


@pytest.mark.parametrize("name", LAWS)
def test_a_misfit_is_what_scipys_best_factor_leaves(name):
    costs, shape = noisy(lambda n: n**1.3, seed=1), np.array([LAWS[name](n) for n in TOKENS])
    best = optimize.least_squares(lambda log_factor: np.log(costs / shape) - log_factor, [0.0])

    assert fit_growth(TOKENS, costs).misfits[name] == pytest.approx(math.sqrt(np.mean(best.fun**2)))


@pytest.mark.parametrize(
    ("name", "law"),
    [("N", lambda n: 3 * n), ("N log N", lambda n: n * math.log2(n)), ("N²", lambda n: n * n / 7)],
)
def test_the_law_behind_noisy_costs_is_found(name, law):
    named = [fit_growth(TOKENS, noisy(law, seed, noise=0.01)).best_law for seed in range(100)]

    assert set(named) <= {name, ""}
    assert named.count(name) > 90


@pytest.mark.parametrize(
    ("exponent", "noise", "named"), [(1.45, 0.05, ""), (1.05, 0.15, "N or N log N"), (1.4, 2, "")]
)
def test_a_law_is_named_only_where_the_interval_supports_it(exponent, noise, named):
    assert fit_growth(TOKENS, noisy(lambda n: n**exponent, 0, noise)).best_law == named


def test_the_interval_holds_the_true_exponent_19_times_in_20():
    fits = [fit_growth(TOKENS, noisy(lambda n: n**2, seed, noise=0.1)) for seed in range(1000)]

    assert np.mean([fit.low <= 2 <= fit.high for fit in fits]) == pytest.approx(0.95, abs=0.02)


def test_two_sizes_give_no_fit():
    assert fit_growth([196, 400], [1.0, 2.0]) is None


def test_a_crossover_is_exact_for_power_laws():
    crossover = last_crossover(TOKENS, [n / 10_000 for n in TOKENS])

    assert (crossover.below, crossover.above, crossover.tokens) == pytest.approx((6400, 12544, 10_000))


def test_only_the_last_crossover_counts():
    assert last_crossover(TOKENS, [2, 0.5, 0.5, 2, 3]).below == 12544
    assert last_crossover(TOKENS, [2, 3, 2, 5, 9]) is None
