"""A column for each key that a grid or a search varies."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pydantic import JsonValue

from dccbench.report.stats.values import value_text
from dccbench.report.tables.table import COUNT_OR_NONE, NUMBER, TEXT, Exact
from dccbench.spec.budget import Budget
from dccbench.spec.study import Point


def add_settings(
    keys: dict[str, str], rows: Sequence[dict[str, Any]], varied: Iterable[str], values: Sequence[Point]
) -> dict[str, str]:
    """Put each row's `values` into it, and return the table's keys with the new ones."""
    added = {}
    for key in sorted(set(varied) - {"precision"} if "precision" in keys else set(varied)):
        # A model's argument could be named like one of the table's own columns.
        column = f"grid_{key}" if key in keys and key not in Budget.model_fields else key
        own = [each.get(key) for each in values]
        added[column] = dtype = _dtype([value for value in own if value is not None])
        for row, value in zip(rows, own, strict=True):
            row[column] = _cell(value, dtype)
    return keys | {column: dtype for column, dtype in added.items() if column not in keys}


def _dtype(values: Collection[JsonValue]) -> str:
    kinds = set(map(type, values))
    return COUNT_OR_NONE if kinds == {int} else NUMBER if kinds <= {int, float} else TEXT


def _cell(value: JsonValue, dtype: str) -> object:
    if value is not None and dtype == TEXT:
        return value_text(value)
    return Exact(value) if isinstance(value, float) else value
