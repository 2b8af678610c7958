"""95% intervals for a difference between models. docs/statistics.md gives the method."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Verdict = Literal["better", "worse", "not separable", "not measured"]

_UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Difference:
    """In points of accuracy. One seed gives no margin, and none gives no mean."""

    by_seed: tuple[float, ...]
    mean: float | None
    margin: float | None
    spread: float | None = None

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.mean is None or self.margin is None:
            return None
        return self.mean - self.margin, self.mean + self.margin

    @property
    def verdict(self) -> Verdict:
        """From this interval alone. `judge` allows for the study's other comparisons."""
        if self.mean is None:
            return "not measured"
        if self.margin is None or abs(self.mean) <= self.margin:
            return "not separable"
        return "better" if self.mean > 0 else "worse"


def paired_difference(by_seed: Sequence[float], one_image: float) -> Difference:
    """Student's t over seeds. `one_image` is the points that one held-out image is worth."""
    if len(by_seed) < 2:
        return Difference(tuple(by_seed), next(iter(by_seed), None), None)
    # Scores are whole images, so a few seeds can tie by chance. That is no evidence of zero spread.
    spread = max(statistics.stdev(by_seed), one_image)
    return Difference(tuple(by_seed), statistics.fmean(by_seed), _margin(spread, len(by_seed)), spread)


def sampling_margin(by_image: NDArray[np.float64]) -> float | None:
    """How far the mean of these points might move on another held-out set of the same size."""
    return _margin(float(by_image.std(ddof=1)), len(by_image)) if len(by_image) > 1 else None


def t_margin(standard_error: float, freedom: int) -> float:
    """Half the width of a 95% interval."""
    from scipy.special import stdtrit  # slow to import, and most tables need no interval

    return float(stdtrit(freedom, _UPPER_QUANTILE)) * standard_error


def _margin(spread: float, count: int) -> float:
    return t_margin(spread / math.sqrt(count), count - 1)
