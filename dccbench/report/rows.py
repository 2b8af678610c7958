"""Between frames, which are merged and grouped, and their rows, which are worded and drawn."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

Row = dict[str, Any]


def frame_of(rows: Sequence[Row], *keys: str) -> pd.DataFrame:
    """Return a frame that keeps each value as it is. With no rows, it still has the columns `keys`."""
    return pd.DataFrame(list(rows), columns=None if rows else list(keys), dtype=object)


def rows_of(frame: pd.DataFrame) -> list[Row]:
    """Return its rows, with None for what is missing."""
    cells = frame.to_numpy(dtype=object, copy=True)
    cells[frame.isna().to_numpy(dtype=bool)] = None
    keys = list(frame.columns)
    return [dict(zip(keys, row, strict=True)) for row in cells]


def grouped(rows: Iterable[Row], *keys: str) -> defaultdict[Any, list[Row]]:
    """Return the rows by their value of one key, or their tuple of several, in the order first met."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys) if keys[1:] else row[keys[0]]].append(row)
    return groups
