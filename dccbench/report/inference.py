"""95% intervals over seeds, and verdicts on a study's differences. docs/statistics.md gives the method."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

LEVEL = 0.05
# The chance that `seeds_needed` settles a verdict.
POWER = 0.8
# In points of top-1. About the margin that a test set of 10,000 images leaves.
DEFAULT_MARGIN = 0.5
# Two seeds can show a large difference, but say next to nothing of the spread.
ENOUGH_SEEDS = 3
MOST_SEEDS = 10**9
SEPARATE = ("better", "worse")
OPEN = ("not separable", "too few seeds")


def t_margin(standard_error: Any, freedom: Any, level: float = LEVEL) -> Any:
    """Return half the width of a t interval, for numbers or for columns of them."""
    return stdtrit(freedom, 1 - level / 2) * standard_error


def sampling_margin(by_image: NDArray[np.floating[Any]]) -> float | None:
    """Return how far the mean of these points might move on another test set of the same size."""
    images = len(by_image)
    return float(t_margin(by_image.std(ddof=1) / math.sqrt(images), images - 1)) if images > 1 else None


def with_intervals(frame: pd.DataFrame, mean: str, std: str) -> pd.DataFrame:
    """Add `spread`, `low` and `high`, given `seeds` and the images `evaluated`. One seed gives none."""
    seeds = frame["seeds"].astype(float)
    # Scores are whole images, so a few seeds can tie by chance. That is no evidence of zero spread.
    spread = np.maximum(frame[std].astype(float), 100 / frame["evaluated"].astype(float))
    margin = t_margin(spread / np.sqrt(seeds), seeds - 1)
    return frame.assign(spread=spread, low=frame[mean] - margin, high=frame[mean] + margin)


def judge(frame: pd.DataFrame, family: "pd.Series[Any]") -> pd.DataFrame:
    """Add `p`, `adjusted_p`, `adjusted_verdict` and `seeds_needed`, given `difference` and `margin`."""
    size = frame["difference"].abs()
    seeds, margin = frame["seeds"].astype(float), frame["margin"].astype(float)

    def p_value(distance: "pd.Series[float]") -> Any:
        """Return the level at which a two-sided t interval reaches this far from its mean."""
        return 2 * stdtr(seeds - 1, -distance.clip(lower=0) * np.sqrt(seeds) / frame["spread"])

    p = p_value(size)
    apart, within = holm(p, family), holm(p_value(margin - size), family)
    cases = {
        "not measured": seeds == 0,
        "equal": within < LEVEL,
        "better": (apart < LEVEL) & (frame["difference"] > 0),
        "worse": apart < LEVEL,
        "not separable": seeds >= ENOUGH_SEEDS,
    }
    verdicts = np.select(list(cases.values()), list(cases), "too few seeds").tolist()
    # Holm shares the level among the tests that are still open.
    levels = [LEVEL / (~(each < LEVEL)).groupby(family).transform("sum") for each in (apart, within)]
    needed = [
        _seeds_needed(*values) if verdict in OPEN and values[0] > 1 else None
        for verdict, *values in zip(verdicts, seeds, size, frame["spread"], margin, *levels, strict=True)
    ]
    return frame.assign(
        p=p, adjusted_p=apart, adjusted_verdict=verdicts, seeds_needed=np.array(needed, float)
    )


def holm(p: "pd.Series[float]", family: "pd.Series[Any]") -> "pd.Series[float]":
    """A test that has too few seeds as yet still counts, so that an incomplete study is not flattered."""
    rising = p.fillna(1).sort_values(kind="stable")
    left = rising.groupby(family).cumcount(ascending=False) + 1
    adjusted: pd.Series[float] = (rising * left).clip(upper=1).groupby(family).cummax()
    return adjusted.reindex(p.index).where(p.notna())


def _seeds_needed(
    seeds: float, size: float, spread: float, margin: float, apart: float, within: float
) -> int:
    """Return the fewest seeds in all that are likely to show the difference, or that it is in the margin."""

    def power(count: int, distances: Sequence[float], level: float) -> float:
        """Return the chance that the interval stays short of each distance."""
        critical = t_margin(1, count - 1, level)
        return float(1 - sum(stdtr(count - 1, critical - d * math.sqrt(count) / spread) for d in distances))

    def settles(count: int) -> bool:
        return max(power(count, [size], apart), power(count, [margin - size, margin + size], within)) >= POWER

    more = range(int(seeds) + 1, MOST_SEEDS)
    return more.start + bisect.bisect_left(more, True, key=settles)
