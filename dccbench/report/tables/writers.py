"""A table as files and as a frame. Text from users stays text in each."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from dccbench.report.tables.latex import to_latex
from dccbench.report.tables.table import COUNT, COUNT_OR_NONE, Column, Table
from dccbench.report.words import printable

TABLES = "tables"


def table_files(tables: Iterable[Table]) -> dict[str, bytes | None]:
    """Return each file's content by name. A table with no row has None, which takes an older one away."""
    forms = {"csv": to_csv, "md": to_markdown, "tex": to_latex}
    return {
        f"{table.name}.{suffix}": form(table).encode() if table.rows else None
        for table in tables
        for suffix, form in forms.items()
    }


def to_frame(table: Table) -> pd.DataFrame:
    def series(column: Column) -> "pd.Series[Any]":
        values = [column.value(row) for row in table.rows]
        return pd.Series(
            values, dtype=COUNT_OR_NONE if column.dtype == COUNT and None in values else column.dtype
        )

    return pd.DataFrame({column.key: series(column) for column in table.stored})


def to_csv(table: Table) -> str:
    def cell(column: Column, value: object) -> object:
        if isinstance(value, str):
            # A spreadsheet would run text that starts like a formula.
            return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value))
        if isinstance(value, bool):
            return str(value).lower()
        return round(value, 6) if isinstance(value, float) and not column.is_exact else value

    file, columns = io.StringIO(), table.filled(table.stored)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(column.key for column in columns)
    writer.writerows([cell(column, column.value(row)) for column in columns] for row in table.rows)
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
