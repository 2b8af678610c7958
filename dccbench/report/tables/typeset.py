"""Fit a table to a two-column page without scaling it. Lengths are in ems of 8 pt Computer Modern."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dccbench.report.tables.table import Column, Table

# LaTeX's own two-column article: 229 and 469 pt by 550. Conferences' pages are larger, and Times is narrower.
COLUMN, PAGE, MOST_LINES = 26.5, 54.5, 48
_GAP = 0.95
# Spare columns are left out before text is wrapped tighter than this.
_READABLE = 16
_LONGEST_PIECE = 7
_BOLD = 1.15
# Rounded up. Any other character counts as the widest.
_WIDTHS = {
    character: width
    for width, characters in {
        0.28: "il.,:;!'|[]",
        0.34: " -fj",
        0.40: "rst()I",
        0.45: "cez",
        0.50: "0123456789ago/*$†‡§°²\\{}_~^",
        0.56: "bdhknpquvxySJ",
        0.69: "BEFLPZα¶",
        0.79: "wACDGHKNOQRTUVXY+−±=<>&×",
        0.84: "m%#",
    }.items()
    for character in characters
}
_WIDEST = 1.05


@dataclass(frozen=True)
class Layout:
    columns: Sequence["Column"]
    # By column.
    cells: Sequence[Sequence[str]]
    widths: Sequence[float]
    is_wide: bool
    # The rows of each float.
    parts: Sequence[Sequence[int]]


def width_of(text: str) -> float:
    return sum(_WIDTHS.get(character, _WIDEST) for character in text)


def pieces(word: str) -> list[str]:
    """Cut a word that no narrow column could hold, such as a path."""
    cut = [""]
    for character in word:
        if width_of(cut[-1] + character) > _LONGEST_PIECE:
            cut.append("")
        cut[-1] += character
    return cut


def wrap(text: str, width: float) -> list[str]:
    lines: list[str] = []
    for word in chain.from_iterable(map(pieces, text.split(" "))):
        if lines and width_of(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def lay_out(table: "Table") -> Layout:
    columns = list(table.columns)
    cells = [table.even_cells(column) for column in columns]
    spans = [_span(column, own, bool(table.best)) for column, own in zip(columns, cells, strict=True)]
    if _total(_wrapped(spans, _READABLE)) > PAGE:
        kept = [place for place, column in enumerate(columns) if not column.is_spare]
        columns, cells, spans = [columns[k] for k in kept], [cells[k] for k in kept], [spans[k] for k in kept]
    room = COLUMN if _total(_wrapped(spans, PAGE)) <= COLUMN else PAGE
    widths = [max(whole, width_of(column.heading)) for (_, whole), column in zip(spans, columns, strict=True)]
    if _total(widths) > room:
        limit = bisect.bisect(range(1, int(PAGE)), room, key=lambda limit: _total(_wrapped(spans, limit)))
        widths = _wrapped(spans, limit)
    heights = [
        max(1 if width_of(cell) <= w else len(wrap(cell, w)) for cell, w in zip(row, widths, strict=True))
        for row in zip(*cells, strict=True)
    ]
    parts = _parts(heights, len(wrap(" ".join(table.notes), room)))
    return Layout(columns, cells, widths, room == PAGE, parts)


def _span(column: "Column", cells: Sequence[str], has_bold: bool) -> tuple[float, float]:
    """Return the least width that it can be wrapped to, and the width at which no cell is wrapped."""
    figures = [cell for cell in cells if column.numeric and not re.search(r"[^\W\d]{3}", cell)]
    words = [piece for text in (column.heading, *cells) for word in text.split(" ") for piece in pieces(word)]
    least = max(map(width_of, (*figures, *words))) * (_BOLD if column.is_score and has_bold else 1)
    return least, max([least, *map(width_of, cells)])


def _wrapped(spans: Sequence[tuple[float, float]], limit: float) -> list[float]:
    return [max(least, min(whole, limit)) for least, whole in spans]


def _total(widths: Sequence[float]) -> float:
    return sum(widths) + _GAP * (len(widths) - 1)


def _parts(heights: Sequence[int], note_lines: int) -> list[list[int]]:
    """As few as hold the rows, and about as long as each other. The last also holds the notes."""
    lines = sum(heights) + note_lines
    target = lines / (1 + (lines - 1) // MOST_LINES) if lines else 0
    parts: list[list[int]] = [[]]
    used = 0
    for row, height in enumerate(heights):
        if parts[-1] and used >= target * len(parts):
            parts.append([])
        parts[-1].append(row)
        used += height
    return parts
