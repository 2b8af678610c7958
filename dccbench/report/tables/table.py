"""A table and its columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dccbench.report.rows import Row
from dccbench.report.words import printable

# A column's dtype in a pandas frame.
TEXT, NUMBER, COUNT, COUNT_OR_NONE, FLAG = "string", "float64", "int64", "Int64", "bool"

Format = Callable[[Any], str]


@dataclass(frozen=True)
class Column:
    """One key of the rows: how a CSV or a frame holds it, and how people read it."""

    key: str
    dtype: str = TEXT
    heading: str = ""
    form: str = ".2f"
    scale: float = 1
    # In place of `form`: this many decimals, or as many as leave the smallest value two digits.
    least_decimals: int | None = None
    # For a cell that says more than its value. It is given the row and the column's number format.
    show: Callable[[Row, Format], str] | None = None
    # A setting, such as a learning rate. A CSV rounds only what was measured.
    is_exact: bool = False
    is_quoted: bool = False
    # Where the best is set in bold.
    is_score: bool = False
    # Whether it gives way on a full LaTeX page.
    is_spare: bool = False
    # Whether LaTeX sets it as a line above the rows that share it.
    is_section: bool = False
    # Whether it is left out where no row has a value. A frame keeps it.
    is_optional: bool = False

    @property
    def numeric(self) -> bool:
        return self.dtype != TEXT

    def value(self, row: Row) -> Any:
        value = row.get(self.key)
        kind = {NUMBER: float, COUNT: int, COUNT_OR_NONE: int, FLAG: bool}.get(self.dtype)
        return kind(value) if kind and value is not None else value

    def cells(self, rows: Sequence[Row]) -> list[str]:
        form, values = self.form, [self.value(row) for row in rows]
        if self.least_decimals is not None:
            needed = (1 - math.floor(math.log10(value * self.scale)) for value in values if value)
            form = f",.{max([self.least_decimals, *needed])}f"

        def number(value: Any) -> str:
            return format(value * self.scale, form).replace("-", "−") if self.numeric else str(value)

        def cell(row: Row, value: Any) -> str:
            return self.show(row, number) if self.show else number(value)

        return [
            "" if value is None else printable(cell(row, value))
            for row, value in zip(rows, values, strict=True)
        ]


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    rows: Sequence[Row]
    # Those of the CSV and the frame, and those that people read.
    stored: Sequence[Column]
    shown: Sequence[Column]
    notes: Sequence[str] = ()

    @property
    def columns(self) -> list[Column]:
        return self.filled(self.shown)

    @property
    def bold_note(self) -> list[str]:
        """The note for the forms that set a row with `is_best` in bold."""
        contested = {row.get("is_best") for row in self.rows} - {None}
        if True in contested:
            return [
                "Bold marks a mean that is separably above every other of its study (paired by seed, Holm)."
            ]
        return ["No mean is bold, since none is separably above every other of its study."] * bool(contested)

    def filled(self, columns: Sequence[Column]) -> list[Column]:
        def is_filled(column: Column) -> bool:
            values = (column.value(row) for row in self.rows)
            return any(value is not None and value is not False and value != "" for value in values)

        return [column for column in columns if not column.is_optional or is_filled(column)]

    def cells(self) -> list[list[str]]:
        return [list(row) for row in zip(*(column.cells(self.rows) for column in self.columns), strict=True)]
