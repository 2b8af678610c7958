"""Does a study of small models predict one of larger models? The effects that both have measured."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from dccbench.report.arms import LARGER
from dccbench.report.data import ReportData
from dccbench.report.inference import SEPARATE
from dccbench.report.rows import Row
from dccbench.report.studies import Study
from dccbench.report.words import counted, listed, seeds_text, span_text
from dccbench.spec.files import digest

PREDICTS = "Do the smaller models predict the larger ones?"

Kind = frozenset[tuple[str, str, float]]


@dataclass(frozen=True)
class SizePair:
    # Several where they have one budget and search.
    smaller: tuple[Study, ...]
    larger: Study
    # Rows of `ReportData.compared`, the smaller models' first, and the same way round at both sizes.
    effects: list[tuple[Row, Row]]

    @property
    def title(self) -> str:
        return f"{_suites(self.smaller)} against {self.larger.suites}"

    @property
    def names(self) -> list[str]:
        """Each effect's, without the size that a bundled model's label has."""
        return [re.sub(r"-(nano|Ti)\b", "", small["comparison"]) for small, _ in self.effects]

    @property
    def labels(self) -> list[str]:
        """Each side's, with whatever else could make an effect differ."""
        sides = (self.smaller, (self.larger,))
        keys = [k for k in ("sizes", "precision") if getattr(self.smaller[0], k) != getattr(self.larger, k)]
        return [_label(*side, keys) for side in zip(sides, zip(*self.effects, strict=True), strict=True)]

    @property
    def answer(self) -> str:
        same_sign = [small["difference"] * large["difference"] > 0 for small, large in self.effects]
        clear = [
            agrees
            for agrees, both in zip(same_sign, self.effects, strict=True)
            if all(row["adjusted_verdict"] in SEPARATE for row in both)
        ]
        signs = f"The same sign at both sizes: {sum(same_sign)} of {counted(len(same_sign), 'effect')}."
        if clear:
            return (
                f"{signs} Separable at both: {len(clear)}, of which {clear.count(False)} with opposite signs."
            )
        smaller, larger = map(seeds_text, zip(*self.effects, strict=True))
        return f"{signs} None is separable at both, with {smaller} of the smaller and {larger} of the larger."


def size_pairs(data: ReportData) -> list[SizePair]:
    """Return the studies on one data set that share effects and differ in size. Tuned ones come first.

    Smaller studies with one budget and search make one pair, which has each effect once, with its most seeds.
    """
    found: dict[tuple[Study, str], dict[Kind, tuple[Row, Row]]] = defaultdict(dict)
    for small, large, shared in _shared_effects(data):
        unmatched = small.rule.model_copy(update={"match": None, "match_network": None})
        kept = found[large, digest([unmatched.identity(), small.precision])]
        for kind, both in shared.items():
            if kind not in kept or both[0]["seeds"] > kept[kind][0]["seeds"]:
                kept[kind] = both
    pairs = []
    for (large, _), kept in found.items():
        keys = dict.fromkeys(small["key"] for small, _ in kept.values())
        pairs.append(SizePair(tuple(data.studies[key] for key in keys), large, list(kept.values())))
    return sorted(pairs, key=lambda pair: not (pair.smaller[0].searched and pair.larger.searched))


def _shared_effects(data: ReportData) -> Iterator[tuple[Study, Study, dict[Kind, tuple[Row, Row]]]]:
    """They are keyed as the larger study has them, whichever way round the smaller one does."""
    effects = {study: _effects(data.comparisons_of(study)) for study in data.studies.values()}
    for small, large in permutations(filter(effects.get, effects), 2):
        own = effects[small]
        shared = {
            kind: (own[kind], row) if kind in own else (own[_opposite(kind)], _turned(row))
            for kind, row in effects[large].items()
            if kind in own or _opposite(kind) in own
        }
        if shared and small.rule.data.fingerprint == large.rule.data.fingerprint:
            lower, upper = (statistics.median(_params(rows)) for rows in zip(*shared.values(), strict=True))
            if upper >= LARGER * lower:
                yield small, large, shared


def _suites(studies: Sequence[Study]) -> str:
    return " and ".join(study.suites for study in studies)


def _label(studies: Sequence[Study], rows: Sequence[Row], differing: Sequence[str]) -> str:
    study, size = studies[0], span_text([round(each / 1e6, 2) for each in _params(rows)])
    budget = [study.length, *(getattr(study, key) for key in differing), study.start]
    tuning = "tuned" if study.searched else "untuned"
    progress = "incomplete" * any(each.is_incomplete for each in studies)
    return listed([_suites(studies), f"{size} M parameters", *budget, tuning, seeds_text(rows), progress])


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
