"""How a cost grows with the token count N. Every fit is in logarithms, so each size weighs the same."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dccbench.report.inference import t_margin

MIN_POINTS = 3
# Halfway from N to N². Timings cannot tell N from N log N, whose exponent at these sizes is about 1.1.
DIVIDING_EXPONENT = 1.5
# Exponents are shown to two decimals.
_ROUNDING = 0.005
LAWS: dict[str, Callable[[float], float]] = {
    "N": lambda tokens: tokens,
    "N log N": lambda tokens: tokens * math.log(tokens),
    "N²": lambda tokens: tokens**2,
}


@dataclass(frozen=True)
class Growth:
    """The exponent b of a·N^b with its 95% interval, and how far the data lie from a·f(N) for each law f."""

    exponent: float
    low: float
    high: float
    # The root mean square of ln(cost / fit). When small, it is the typical relative error.
    misfits: dict[str, float]
    # Those whose own exponent, over these sizes, lies in the interval.
    possible_laws: tuple[str, ...]
    # The sizes that were fitted, and the back ends that ran them.
    tokens: tuple[int, ...]
    backends: tuple[str, ...]

    @property
    def is_subquadratic(self) -> bool | None:
        """None where the interval is too wide to tell."""
        return None if self.low <= DIVIDING_EXPONENT <= self.high else self.high < DIVIDING_EXPONENT

    @property
    def best_law(self) -> str:
        """The laws that the interval supports, or nothing if it cannot tell N² from the others."""
        return " or ".join(self.possible_laws) if self.is_subquadratic is not None else ""


@dataclass(frozen=True)
class Crossover:
    """Two curves trade places between these sizes, at about `tokens`."""

    below: int
    above: int
    tokens: float


def fit_growth(
    tokens: Sequence[int], costs: Sequence[float], backends: tuple[str, ...] = ()
) -> Growth | None:
    """Return None for fewer than MIN_POINTS sizes, which leave no scatter to take an interval from."""
    if len(set(tokens)) < MIN_POINTS:
        return None
    log_costs = np.log(np.asarray(costs, dtype=float))
    x, y = np.log(tokens) - np.log(tokens).mean(), log_costs - log_costs.mean()
    slope, freedom = float(x @ y / (x @ x)), len(tokens) - 2
    standard_error = math.sqrt(((y - slope * x) ** 2).sum() / freedom / (x @ x))
    margin = float(t_margin(standard_error, freedom))
    shapes = {name: np.log([law(n) for n in tokens]) for name, law in LAWS.items()}
    misfits = {name: float(np.std(log_costs - shape)) for name, shape in shapes.items()}
    gaps = {name: abs(x @ shape / (x @ x) - slope) for name, shape in shapes.items()}
    possible = tuple(name for name, gap in gaps.items() if gap <= margin + _ROUNDING)
    return Growth(slope, slope - margin, slope + margin, misfits, possible, tuple(tokens), backends)


def last_crossover(tokens: Sequence[int], ratios: Sequence[float]) -> Crossover | None:
    """Return where the ratio of two curves last passes 1, taking each as straight on log-log axes."""
    for index in reversed(range(1, len(tokens))):
        before, after = math.log(ratios[index - 1]), math.log(ratios[index])
        if (before > 0) != (after > 0):
            below, above = tokens[index - 1], tokens[index]
            return Crossover(below, above, below * (above / below) ** (before / (before - after)))
    return None
