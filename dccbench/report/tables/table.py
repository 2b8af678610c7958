"""A table, and its files. Text from users stays text in each."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dccbench.records.atomic import write_atomically
from dccbench.report.tables.latex import to_latex

Row = Mapping[str, Any]

# A column's dtype in a pandas frame.
TEXT, NUMBER, COUNT, COUNT_OR_NONE = "string", "float64", "int64", "Int64"
FLAG = "bool"


class Exact(float):
    """A setting, such as a learning rate. A CSV rounds only what was measured."""


@dataclass(frozen=True)
class Column:
    """A column as people read it. The CSV has the rows' own keys and unformatted numbers."""

    heading: str
    show: Callable[[Row], str]
    numeric: bool = True
    # Where the best is set in bold.
    is_score: bool = False
    # The rest are for LaTeX: whether it gives way on a full page, and `show` with one number of decimals.
    is_spare: bool = False
    show_evenly: Callable[[Row], str] | None = None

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
    # The rows whose score is separably the best.
    best: Collection[int] = ()

    def cells(self) -> list[list[str]]:
        return [[printable(column.show(row)) for column in self.columns] for row in self.rows]

    def even_cells(self, column: Column) -> list[str]:
        return [printable((column.show_evenly or column.show)(row)) for row in self.rows]

    def write(self, folder: Path, labelled: "Table | None" = None) -> None:
        """`labelled` is this table as a paper would print it, where that differs."""
        folder.mkdir(parents=True, exist_ok=True)
        forms = {".csv": to_csv(self), ".md": to_markdown(self), ".tex": to_latex(labelled or self)}
        for suffix, form in forms.items():
            write_atomically(folder / f"{self.name}{suffix}", form, durable=False)


def text(heading: str, key: str) -> Column:
    return Column(heading, lambda row: row[key] or "", numeric=False)


def number(heading: str, key: str, form: str, scale: float = 1) -> Column:
    return Column(heading, lambda row: "" if row[key] is None else format(row[key] * scale, form))


def spare(column: Column) -> Column:
    return replace(column, is_spare=True)


def decimals_for(values: Iterable[float | None], least: int) -> int:
    """One count for a whole column, which leaves its smallest value two significant digits."""
    return max([least, *(1 - math.floor(math.log10(value)) for value in values if value)])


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
