"""What must be said wherever a figure is shown: a symbol beside it, and a note that explains the symbol."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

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


def marks_on(subject: str, details: dict[Symbol, str]) -> tuple[Mark, ...]:
    """A symbol with no detail does not apply."""
    return tuple(Mark(symbol, subject, detail) for symbol, detail in details.items() if detail)


def marked(text: str, marks: Iterable[Mark]) -> str:
    used = {mark.symbol for mark in marks}
    return text and f"{text} {''.join(symbol for symbol in Symbol if symbol in used)}".rstrip()


def _some(subjects: list[str]) -> str:
    """A grid can mark a hundred rows alike, and each of them carries the symbol anyway."""
    if len(subjects) <= MOST_SUBJECTS:
        return "; ".join(subjects)
    return f"{subjects[0]} and {len(subjects) - 1} others"


def mark_notes(marks: Iterable[Mark]) -> list[str]:
    subjects: dict[tuple[Symbol, str], dict[str, None]] = defaultdict(dict)
    for mark in sorted(marks, key=lambda mark: list(Symbol).index(mark.symbol)):
        subjects[mark.symbol, mark.detail][mark.subject] = None
    return [
        f"{symbol} {_NOTES[symbol].format(subjects=_some(list(names)), detail=detail)}"
        for (symbol, detail), names in subjects.items()
    ]
