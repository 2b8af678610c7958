"""A table as LaTeX floats that go into a two-column paper as they are. Widths are counted in characters."""

import bisect
import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from dccbench.report.marks import Symbol
from dccbench.report.tables.latex_text import escape
from dccbench.report.tables.table import Column, Table

# LaTeX's own two-column article, at 8 pt. Conferences' pages are larger.
COLUMN, PAGE, MOST_LINES = 53, 111, 49
_GAP, _EMS_A_CHARACTER = 2, 0.51
# Spare columns are left out before text is wrapped tighter than this.
_READABLE = 24
_LONGEST_WORD = 12
# A word that is too long may be cut after this many characters.
_PIECE = 5
_SYMBOLS = "".join(Symbol)
_MARKED = re.compile(rf"(.*?) ?([{re.escape(_SYMBOLS)}]*)")
# As many as the gap between two columns holds.
_MOST_HANGING_MARKS = 2

Cells = dict[Column, list[str]]


def to_latex(table: Table) -> str:
    """A table that is larger than a page becomes several, labelled tab:NAME, tab:NAME-2 and so on."""
    cells = {column: column.cells(table.rows) for column in table.columns if not column.is_section}
    if _total(_widths(cells, _READABLE)) > PAGE:
        cells = {column: own for column, own in cells.items() if not column.is_spare}
    room = COLUMN if _total(_widths(cells, PAGE)) <= COLUMN else PAGE
    notes, environment = [*table.notes, *table.bold_note], "table*" if room == PAGE else "table"
    tabulars = [
        each for some in _fitting(cells) for each in _tabulars(table, some, room, len(" ".join(notes)))
    ]
    lines = [r"% Written by dccbench. Needs \usepackage{booktabs}."]
    for number, tabular in enumerate(tabulars, start=1):
        lines += [
            # With p, a float that is too tall for the top of a page still gets placed.
            rf"\begin{{{environment}}}[tp]",
            rf"\caption{{{escape(table.title)}{' (continued)' * (number > 1)}.}}",
            rf"\label{{tab:{table.name}{f'-{number}' * (number > 1)}}}",
            r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            *tabular,
        ]
        if notes and number == len(tabulars):
            lines += [r"\par\smallskip\raggedright", *(_breakable(note, _READABLE) for note in notes)]
        lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def _fitting(cells: Cells) -> list[Cells]:
    """Return the columns in sets that each fit the page, and that each start with the rows' names."""
    names, rest = ([column for column in cells if column.numeric == is_figure] for is_figure in (False, True))
    if _total(_widths(cells, 0)) <= PAGE or len(rest) < 2:
        return [cells]
    halves = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    return [some for half in halves for some in _fitting({column: cells[column] for column in names + half})]


def _tabulars(table: Table, cells: Cells, room: int, note_length: int) -> Iterator[Iterator[str]]:
    widths = _widths(
        cells, bisect.bisect(range(1, PAGE), room, key=lambda most: _total(_widths(cells, most)))
    )
    heights = [[_lines(cell, column, widths[column]) for cell in own] for column, own in cells.items()]
    sections = sum(len(list(groupby(c.cells(table.rows)))) for c in table.columns if c.is_section)
    heading = max(len(_heading_lines(column, widths[column])) for column in cells)
    row_heights = [max(1, *row) for row in zip(*heights, strict=True)]
    for rows in _parts(row_heights, sections + note_length // room + 1, MOST_LINES - heading):
        yield _tabular(table, cells, widths, rows)


def _has_words(cell: str, column: Column) -> bool:
    """Whether it may be wrapped, as a figure may not."""
    return not column.numeric or bool(re.search(r"[^\W\d]{3}", cell))


def _lines(cell: str, column: Column, width: int) -> int:
    """Return about how many it takes. A long word's pieces may be of wide characters, and count twice."""
    doubled = " ".join(
        " ".join(2 * piece for piece in textwrap.wrap(word, _PIECE)) if len(word) >= _READABLE else word
        for word in cell.split()
    )
    return len(textwrap.wrap(doubled, max(1, width - 2))) if _has_words(cell, column) else 1


def _widths(cells: Cells, most: int) -> dict[Column, int]:
    """Return each column's, with its text wrapped at `most`."""
    widths = {}
    for column, own in cells.items():
        words = [min(len(word), _LONGEST_WORD) + 1 for word in " ".join([column.heading, *own]).split()]
        lengths = [
            min(len(cell) + 2, most) if _has_words(cell, column) else len(cell.rstrip(_SYMBOLS))
            for cell in own
        ]
        widths[column] = max([*words, *lengths], default=3)
    return widths


def _total(widths: dict[Column, int]) -> int:
    return sum(widths.values()) + _GAP * (len(widths) - 1)


def _parts(heights: Sequence[int], note_lines: int, most_lines: int) -> list[list[int]]:
    """Return the rows of each float: as few as hold them, and about as long. The last holds the notes."""
    lines = sum(heights) + note_lines
    target, parts, used = lines / (1 + (lines - 1) // most_lines), [list[int]()], 0
    for row, height in enumerate(heights):
        if parts[-1] and used >= target * len(parts):
            parts.append([])
        parts[-1].append(row)
        used += height
    return parts


def _tabular(table: Table, cells: Cells, widths: dict[Column, int], rows: Sequence[int]) -> Iterator[str]:
    sides = {column: "r" if column.numeric else "l" for column in cells}
    yield rf"\begin{{tabular}}{{@{{}}{''.join(sides.values())}@{{}}}}"
    yield r"\toprule"
    yield " & ".join(_heading(column, sides[column], widths[column]) for column in cells) + r" \\"
    yield r"\midrule"
    sections = [column.cells(table.rows) for column in table.columns if column.is_section]
    for row in rows:
        for names in (names for names in sections if row == rows[0] or names[row] != names[row - 1]):
            name = _cell(names[row], Column("section"), max(_total(widths), COLUMN), bold=False)
            yield rf"\multicolumn{{{len(cells)}}}{{@{{}}l@{{}}}}{{\emph{{{name}}}}} \\"
        is_best = bool(table.rows[row].get("is_best"))
        line = (
            _cell(own[row], column, widths[column], bold=column.is_score and is_best)
            + (_padding(own[row], own) if column.is_quoted else "")
            for column, own in cells.items()
        )
        yield " & ".join(line) + r" \\"
    yield r"\bottomrule"
    yield r"\end{tabular}"


def _heading_lines(column: Column, width: int) -> list[str]:
    return textwrap.wrap(column.heading, max(1, width - 1))


def _heading(column: Column, side: str, width: int) -> str:
    lines = [escape(line) for line in _heading_lines(column, width)]
    return rf"\shortstack[{side}]{{" + r"\\".join(lines) + "}" if lines[1:] else "".join(lines)


def _breakable(text: str, width: int) -> str:
    """Let LaTeX cut a word that is too long for this width."""
    # Symbols are about twice as wide as letters.
    lengths = ((word, len(word) + len(re.findall(r"[^\w.,()-]", word))) for word in text.split())
    words = (
        textwrap.wrap(word, _PIECE) if length >= min(width, _READABLE) else [word] for word, length in lengths
    )
    return " ".join(r"\allowbreak{}".join(map(escape, pieces)) for pieces in words)


def _cell(text: str, column: Column, width: int, *, bold: bool) -> str:
    if _has_words(text, column) and len(text) + 2 > width:
        ragged = r"\raggedleft" if column.numeric else r"\raggedright"
        return rf"\parbox[t]{{{width * _EMS_A_CHARACTER:.1f}em}}{{{ragged} {_breakable(text, width)}\strut}}"
    found = _MARKED.fullmatch(text) if column.numeric else None
    figure, marks = found.groups() if found else (text, "")
    shown = rf"\textbf{{{escape(figure)}}}" if bold else escape(figure)
    if not marks:
        return shown
    raised = rf"\textsuperscript{{{escape(marks).replace('$^', '$')}}}"
    # Marks hang in the gap, so that the digits stay in line.
    return shown + (rf"\rlap{{{raised}}}" if len(marks) <= _MOST_HANGING_MARKS else raised)


def _padding(text: str, column: Sequence[str]) -> str:
    """A quoted figure keeps the digits that were printed, and lines up on its decimal point."""
    own, *others = (len(cell.partition(".")[2]) for cell in (text, *column))
    return rf"\phantom{{{'0' * (max(others) - own)}}}" if 0 < own < max(others) else ""
