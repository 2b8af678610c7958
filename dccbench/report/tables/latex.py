"""A table as LaTeX floats that go into a two-column paper as they are."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dccbench.report.stats.marks import Symbol
from dccbench.report.tables.typeset import Layout, lay_out, pieces, width_of, wrap

if TYPE_CHECKING:
    from dccbench.report.tables.table import Column, Table

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # a line break would take these as options
    **{
        letter: f"$\\{name.lower() if letter.islower() else name.title()}$"
        for letter in _GREEK
        for name in [unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")]
    },
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "§": r"\S{}",
    "¶": r"\P{}",
    "°": r"$^\circ$",
    "²": "$^2$",
}
_MARKED = re.compile(rf"(.*?) ?([{re.escape(''.join(Symbol))}]*)")
# As many as the gap between two columns holds.
_MOST_HANGING_MARKS = 2


def to_latex(table: "Table") -> str:
    """A table that is longer than a page becomes several, labelled tab:NAME, tab:NAME-2 and so on."""
    layout = lay_out(table)
    floats = (
        line for part, rows in enumerate(layout.parts, start=1) for line in _float(table, layout, rows, part)
    )
    return "\n".join([r"% Needs \usepackage{booktabs}.", *floats]) + "\n"


def _escape(text: str) -> str:
    return "".join(_ESCAPES.get(each, each) if each.isprintable() else " " for each in text)


def _float(table: "Table", layout: Layout, rows: Sequence[int], part: int) -> Iterator[str]:
    environment = "table*" if layout.is_wide else "table"
    columns = list(zip(layout.columns, layout.widths, strict=True))
    # With p, a float that is too tall for the top of a page still gets placed.
    yield rf"\begin{{{environment}}}[tp]"
    yield rf"\caption{{{_escape(table.title)}{' (continued)' if part > 1 else ''}.}}"
    yield rf"\label{{tab:{table.name}{f'-{part}' if part > 1 else ''}}}"
    yield r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{4pt}"
    yield rf"\begin{{tabular}}{{@{{}}{''.join(_side(column) for column in layout.columns)}@{{}}}}"
    yield r"\toprule"
    yield " & ".join(_heading(column, width) for column, width in columns) + r" \\"
    yield r"\midrule"
    for row in rows:
        cells = (
            _cell(cells[row], column, width, bold=column.is_score and row in table.best)
            + _padding(cells[row], cells) * column.quoted
            for (column, width), cells in zip(columns, layout.cells, strict=True)
        )
        yield " & ".join(cells) + r" \\"
    yield r"\bottomrule"
    yield r"\end{tabular}"
    if table.notes and part == len(layout.parts):
        yield r"\par\smallskip\raggedright"
        yield from (" ".join(map(_breakable, note.split(" "))) for note in table.notes)
    yield rf"\end{{{environment}}}"


def _side(column: "Column") -> str:
    return "r" if column.numeric else "l"


def _heading(column: "Column", width: float) -> str:
    first, *more = map(_escape, wrap(column.heading, width))
    return rf"\shortstack[{_side(column)}]{{" + r"\\".join([first, *more]) + "}" if more else first


def _breakable(word: str) -> str:
    return r"\allowbreak{}".join(map(_escape, pieces(word)))


def _cell(text: str, column: "Column", width: float, *, bold: bool) -> str:
    if width_of(text) > width:
        ragged = r"\raggedleft" if column.numeric else r"\raggedright"
        return rf"\parbox[t]{{{width:.1f}em}}{{{ragged} {' '.join(map(_breakable, text.split(' ')))}\strut}}"
    found = _MARKED.fullmatch(text) if column.numeric else None
    figure, marks = found.groups() if found else (text, "")
    shown = rf"\textbf{{{_escape(figure)}}}" if bold else _escape(figure)
    if not marks:
        return shown
    raised = rf"\textsuperscript{{{_escape(marks).replace('$^', '$')}}}"
    # Marks hang in the gap, so that the digits stay in line.
    return shown + (rf"\rlap{{{raised}}}" if len(marks) <= _MOST_HANGING_MARKS else raised)


def _padding(text: str, column: Sequence[str]) -> str:
    """A quoted figure keeps the digits that were printed, and lines up on its decimal point."""
    own, *others = (len(cell.partition(".")[2]) for cell in (text, *column))
    lacking = max(others) - own
    is_figure = re.fullmatch(r"\d+\.\d+", text) and all(re.fullmatch(r"[\d.]*", cell) for cell in column)
    return rf"\phantom{{{'0' * lacking}}}" if is_figure and lacking else ""
