"""A table, and its CSV, Markdown and LaTeX forms. Text from users stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dccbench.records.atomic import write_atomically

Row = Mapping[str, Any]

# A column's dtype in a pandas frame.
TEXT, NUMBER, COUNT, COUNT_OR_NONE = "string", "float64", "int64", "Int64"
FLAG = "bool"

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # a line break would take these as options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "α": r"$\alpha$",
    "−": "$-$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "§": r"\S{}",
    "¶": r"\P{}",
    "°": r"$^\circ$",
    "²": "$^2$",
}


class Exact(float):
    """A setting, such as a learning rate. A CSV rounds only what was measured."""


@dataclass(frozen=True)
class Column:
    """A column as people read it. The CSV has the rows' own keys and unformatted numbers."""

    heading: str
    show: Callable[[Row], str]
    numeric: bool = True

    @property
    def quoted(self) -> bool:
        return self.heading.startswith("Paper")


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    # The CSV's columns. A table that is also a frame maps each to its dtype.
    keys: Collection[str]
    rows: Sequence[Row]
    columns: Sequence[Column]
    notes: Sequence[str] = ()

    def cells(self) -> list[list[str]]:
        return [[printable(column.show(row)) for column in self.columns] for row in self.rows]

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, render in ((".csv", to_csv), (".md", to_markdown), (".tex", to_latex)):
            write_atomically(folder / f"{self.name}{suffix}", render(self), durable=False)


def text(heading: str, key: str) -> Column:
    return Column(heading, lambda row: row[key] or "", numeric=False)


def number(heading: str, key: str, form: str, scale: float = 1) -> Column:
    return Column(heading, lambda row: "" if row[key] is None else format(row[key] * scale, form))


def if_any(rows: Sequence[Row], key: str, column: Column) -> list[Column]:
    """A column that is shown only where it has something to say."""
    return [column] if any(row[key] not in (None, "") for row in rows) else []


def printable(value: str) -> str:
    return "".join(character if character.isprintable() else " " for character in value)


def to_csv(table: Table) -> str:
    def cell(value: object) -> object:
        if isinstance(value, str):
            # A spreadsheet would run text that starts like a formula.
            return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value))
        if isinstance(value, bool):
            return str(value).lower()
        return round(value, 6) if isinstance(value, float) and not isinstance(value, Exact) else value

    file = io.StringIO()
    lines = [table.keys, *([cell(row[key]) for key in table.keys] for row in table.rows)]
    csv.writer(file, lineterminator="\n").writerows(lines)
    return file.getvalue()


def to_markdown(table: Table) -> str:
    def escape(value: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(value))

    lines = [
        [escape(column.heading) for column in table.columns],
        ["---:" if column.numeric else "---" for column in table.columns],
        *([escape(cell) for cell in row] for row in table.cells()),
    ]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([f"# {escape(table.title)}", grid, *map(escape, table.notes)]) + "\n"


def to_latex(table: Table) -> str:
    def escape(value: str) -> str:
        return "".join(_LATEX.get(character, character) for character in printable(value))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(escape, cells)) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape(' '.join([table.title + '.', *table.notes]))}}}",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{{''.join('r' if column.numeric else 'l' for column in table.columns)}}}",
        r"\toprule",
        line([column.heading for column in table.columns]),
        r"\midrule",
        *map(line, table.cells()),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
