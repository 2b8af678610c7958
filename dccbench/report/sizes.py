"""Does a study of small models predict one of larger models? The effects that both have measured."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from dccbench.report.arms import LARGER
from dccbench.report.data import ReportData
from dccbench.report.inference import SEPARATE
from dccbench.report.rows import Row
from dccbench.report.studies import Study
from dccbench.report.words import counted, listed, span_text


@dataclass(frozen=True)
class SizePair:
    """Each tuple has the smaller study first."""

    studies: tuple[Study, Study]
    # Rows of `ReportData.compared`, the same way round at both sizes.
    effects: list[tuple[Row, Row]]

    @property
    def labels(self) -> list[str]:
        sizes = (
            span_text([round(p / 1e6, 2) for p in _params(rows)]) for rows in zip(*self.effects, strict=True)
        )
        return [
            listed([s.suites, f"{size} M parameters", s.length, s.start, "under way" * s.is_under_way])
            for s, size in zip(self.studies, sizes, strict=True)
        ]

    @property
    def answer(self) -> str:
        same_sign = [small["difference"] * large["difference"] > 0 for small, large in self.effects]
        clear = [
            agrees
            for agrees, both in zip(same_sign, self.effects, strict=True)
            if all(row["adjusted_verdict"] in SEPARATE for row in both)
        ]
        return (
            f"The same sign at both sizes: {sum(same_sign)} of {counted(len(same_sign), 'effect')}. "
            f"Separable at both: {len(clear)}, of which {clear.count(False)} with opposite signs."
        )


def size_pairs(data: ReportData) -> Iterator[SizePair]:
    """Return every two studies on one data set that share an effect, and differ in their models' size."""
    effects = {study: _effects(data.comparisons_of(study)) for study in data.studies.values()}
    for small, large in permutations(filter(effects.get, effects), 2):
        either_way = {_opposite(kind): _turned(row) for kind, row in effects[large].items()} | effects[large]
        shared = [(row, either_way[kind]) for kind, row in effects[small].items() if kind in either_way]
        if shared and small.rule.data.fingerprint == large.rule.data.fingerprint:
            lower, upper = (statistics.median(_params(rows)) for rows in zip(*shared, strict=True))
            if upper >= LARGER * lower:
                yield SizePair((small, large), shared)


Kind = frozenset[tuple[str, str, float]]


def _effects(comparisons: Sequence[Row]) -> dict[Kind, Row]:
    """Return the measured ones by what they set against what, whatever its size."""
    return {
        frozenset((arm["family"], arm["point_text"], weight) for arm, weight in row["terms"]): row
        for row in comparisons
        if row["seeds"] and len({(arm["family"], arm["point_text"]) for arm, _ in row["terms"]}) > 1
    }


def _opposite(kind: Kind) -> Kind:
    return frozenset((family, point, -weight) for family, point, weight in kind)


def _turned(row: Row) -> Row:
    low, high = (None if row[key] is None else -row[key] for key in ("high", "low"))
    return row | {"difference": -row["difference"], "low": low, "high": high}


def _params(rows: Sequence[Row]) -> list[int]:
    return [arm["params"] for row in rows for arm, _ in row["terms"]]
