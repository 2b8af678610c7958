"""A run's learning curve, a line of JSON for each point, so that a run under way can add to it."""

import re
from collections.abc import Iterable
from pathlib import Path

from dccbench.records.atomic import write_atomically
from dccbench.records.formats import Percent, Stored

_WHOLE_LINE = re.compile(rb"{[^{}]*}")


class CurvePoint(Stored):
    """`loss` and `grad_norm` are means over the steps since the last point. The norm is before clipping."""

    FILE_NAME = "curve.jsonl"

    step: int
    epoch: float
    loss: float
    lr: float
    # None where fp16's scaler skipped every step.
    grad_norm: float | None = None
    images_per_second: float | None = None
    # At evaluations alone.
    held_out_loss: float | None = None
    top1: Percent | None = None
    top5: Percent | None = None


def read_curve(folder: Path) -> list[CurvePoint]:
    """Runs of the first release have none. A line that is being written, or was torn, is passed over."""
    path = folder / CurvePoint.FILE_NAME
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [CurvePoint.parse(line, path) for line in lines if _WHOLE_LINE.fullmatch(line)]


def write_curve(folder: Path, points: Iterable[CurvePoint]) -> None:
    write_atomically(folder / CurvePoint.FILE_NAME, "".join(map(_line, points)))


def extend_curve(folder: Path, point: CurvePoint) -> None:
    with (folder / CurvePoint.FILE_NAME).open("a", encoding="utf-8") as file:
        file.write(_line(point))


def _line(point: CurvePoint) -> str:
    return point.model_dump_json(exclude_none=True) + "\n"
