"""What must be said wherever a figure is shown: a symbol beside it, and a note that explains the symbol."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from dccbench.records.behaviour import PART_NAMES, differing_parts
from dccbench.records.folder import StoredRun
from dccbench.records.formats import Launch
from dccbench.records.migrations import has_batch_norm
from dccbench.report.rows import Row
from dccbench.report.words import listed
from dccbench.spec.run import PretrainedSpec

MOST_SUBJECTS = 4


class Symbol(StrEnum):
    UNLIKE = "†"
    EDGE = "‡"
    FAILED = "§"
    REGULARISED = "¶"
    PUBLISHED = "°"
    # Beside the MACs. The others stand beside a score.
    COUNT = "*"


_NOTES = {
    Symbol.UNLIKE: "Unlike runs are mixed in {subjects}: {detail}.",
    Symbol.EDGE: "The search's choice of {detail} is at its edge for {subjects}. A wider one may score more.",
    Symbol.FAILED: "Failed seeds are left out of {subjects}, which can flatter a mean.",
    Symbol.REGULARISED: "Regularisation that the budget gave no other model is in {subjects}: {detail}.",
    Symbol.PUBLISHED: "Published with dccbench and not run here: {subjects}. Hardware: {detail}.",
    Symbol.COUNT: "The MACs of {subjects}: {detail}.",
}


@dataclass(frozen=True)
class Mark:
    symbol: Symbol
    subject: str
    detail: str


def marks_on(subject: str, details: Mapping[Symbol, str]) -> tuple[Mark, ...]:
    """A symbol with no detail does not apply."""
    return tuple(Mark(symbol, subject, detail) for symbol, detail in details.items() if detail)


def marked(text: str, marks: Iterable[Mark]) -> str:
    used = {mark.symbol for mark in marks}
    return text and f"{text} {''.join(symbol for symbol in Symbol if symbol in used)}".rstrip()


def mark_notes(marks: Iterable[Mark]) -> list[str]:
    subjects: dict[tuple[Symbol, str], dict[str, None]] = defaultdict(dict)
    for mark in sorted(marks, key=lambda mark: list(Symbol).index(mark.symbol)):
        subjects[mark.symbol, mark.detail][mark.subject] = None
    return [
        f"{symbol} {_NOTES[symbol].format(subjects=_some(list(names)), detail=detail)}"
        for (symbol, detail), names in subjects.items()
    ]


def _some(subjects: list[str]) -> str:
    """A grid can mark a hundred rows alike, and each of them carries the symbol anyway."""
    if len(subjects) <= MOST_SUBJECTS:
        return "; ".join(subjects)
    return f"{subjects[0]} and {len(subjects) - 1} others"


def unlike(sides: Sequence[Sequence[Row]]) -> str:
    """Return the reason for †: what differs, besides the seed, among some models' rows of `Frames.scores`."""
    scores, seen, batches = [row for side in sides for row in side], defaultdict(set), defaultdict(set)
    for name, value in (condition for side in sides for condition in _conditions(side)):
        seen[name].add(str(value))
    for row in scores:
        batches[row["budget_id"], row["seed"]].add(row["stored"].result.batch_fingerprint)
    parts = [f"{PART_NAMES[part]} differs" for part in differing_parts(row["behaviour"] for row in scores)]
    # Shorter first, which puts numbers in order.
    several = (
        f"{name} {' and '.join(sorted(sorted(own), key=len))}" for name, own in seen.items() if len(own) > 1
    )
    return listed(
        [*parts, "one seed's batches differ" * any(len(own) > 1 for own in batches.values()), *several]
    )


def _conditions(scores: Sequence[Row]) -> Iterator[tuple[str, object]]:
    """Return what could change one model's scores, and shows in no probe of a run's behaviour."""
    batch_norm = any(has_batch_norm(row["stored"]) for row in scores)
    starts = list(dict.fromkeys(_start(row["stored"]) for row in scores))
    for row in scores:
        run, evaluation = row["stored"], row["evaluation"]
        if starts[1:]:
            yield (
                f"{run.spec.model.label}'s published weights or normalisation, versions",
                starts.index(_start(run)) + 1,
            )
        # Splitting a batch changes the result only where batch norm sees the parts.
        for launch in _launches_that_trained(run) if batch_norm else ():
            share = math.ceil(run.spec.budget.batch_size / launch.hardware.ranks)
            # A rank cuts its share into equal parts, so two limits can give the same parts.
            yield "batch norm's micro-batch", math.ceil(share / math.ceil(share / launch.micro_batch))
            yield "batch norm's ranks", launch.hardware.ranks
        if evaluation:
            yield "eval's class order", evaluation.class_order
            yield "eval's precision", evaluation.precision
            yield "eval's outputs", "masked" if evaluation.masked else "unmasked"


def _start(run: StoredRun) -> tuple[object, ...]:
    return isinstance(run.spec.init, PretrainedSpec) and run.spec.init.sha256, run.spec.normalisation


def _launches_that_trained(run: StoredRun) -> list[Launch]:
    launches = run.result.launches if run.result else ()
    ends = [*(launch.first_step for launch in launches[1:]), run.spec.steps]
    return [launch for launch, end in zip(launches, ends, strict=False) if launch.first_step < end]
