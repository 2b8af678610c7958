"""Verdicts on all of a study's differences together. docs/statistics.md gives the method."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dccbench.report.stats.intervals import Difference

Verdict = Literal["better", "worse", "equal", "not separable", "too few seeds", "not measured"]

LEVEL = 0.05
# In points of top-1. About the margin that a test set of 10,000 images leaves.
DEFAULT_MARGIN = 0.5
# Two seeds can show a large difference, but say next to nothing of the spread.
ENOUGH_SEEDS = 3
MOST_SEEDS = 10**9


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    # For no difference: by itself, and after Holm's adjustment.
    p: float | None = None
    adjusted_p: float | None = None
    # In all, for an open verdict, if the difference and its spread stay as they are.
    seeds_needed: int | None = None


def judge(differences: Sequence[Difference], margins: Sequence[float]) -> list[Judgement]:
    tested = {
        index: (abs(each.mean), each.spread, len(each.by_seed))
        for index, each in enumerate(differences)
        if each.mean is not None and each.spread is not None
    }
    apart = {index: _p(*values) for index, values in tested.items()}
    within = {index: _p(margins[index] - size, *rest) for index, (size, *rest) in tested.items()}
    adjusted, adjusted_within = holm(apart), holm(within)

    def judgement(index: int, difference: Difference) -> Judgement:
        if index not in tested:
            return Judgement("too few seeds" if difference.by_seed else "not measured")
        size, spread, seeds = tested[index]
        p_values = apart[index], adjusted[index]
        if adjusted_within[index] < LEVEL:
            return Judgement("equal", *p_values)
        if adjusted[index] < LEVEL:
            return Judgement("better" if size == difference.mean else "worse", *p_values)
        # Holm shares the level among the tests that are still open.
        needed = min(
            _seeds_needed(distance, spread, seeds, LEVEL / sum(p >= LEVEL for p in family.values()))
            for distance, family in ((size, adjusted), (margins[index] - size, adjusted_within))
        )
        return Judgement("not separable" if seeds >= ENOUGH_SEEDS else "too few seeds", *p_values, needed)

    return [judgement(index, difference) for index, difference in enumerate(differences)]


def holm(p_values: dict[int, float]) -> dict[int, float]:
    adjusted, highest = {}, 0.0
    for rank, index in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted


def _p(distance: float, spread: float, seeds: float) -> float:
    """The p-value at which a two-sided t interval reaches `distance` from its mean."""
    from scipy.special import stdtr  # slow to import, and most tables need no interval

    if distance <= 0 or not spread:
        return float(distance <= 0)
    return 2 * float(stdtr(seeds - 1, -distance * math.sqrt(seeds) / spread))


def _seeds_needed(distance: float, spread: float, seeds: int, level: float) -> int:
    more = range(seeds + 1, MOST_SEEDS)
    return more.start + bisect.bisect_left(more, True, key=lambda count: _p(distance, spread, count) < level)
