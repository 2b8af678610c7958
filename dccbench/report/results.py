"""Runs, means and comparisons as pandas frames. docs/tables.md describes their columns."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from dccbench.records.migrations import learning_curve
from dccbench.records.status import differing_values, run_status
from dccbench.report.arms import cost_cells
from dccbench.report.data import ReportData, on_held_out
from dccbench.report.frames import METRICS
from dccbench.report.reading import Selection
from dccbench.report.rows import Row
from dccbench.report.tables.columns import columns
from dccbench.report.tables.table import Table
from dccbench.report.tables.views import VIEWS, write_views
from dccbench.report.tables.writers import to_frame
from dccbench.report.words import listed, values_text

_MEASURED = {"train_loss", "images_per_second", "wall_time_s", "precision"}
_RUN_COLUMNS = columns(
    "run suite model seed state",
    *METRICS,
    "train_loss images_per_second wall_time_s precision params gmacs gmacs_without_fft steps lr budget cause",
    "folder trial study data values date published",
)
_CURVE_COLUMNS = columns(
    "run suite model seed state budget step epoch loss lr grad_norm images_per_second held_out_loss", *METRICS
)


class Results:
    """The runs in some output folders, as they stood when this was made. `only` picks a launch's by name.

    Each table is a frame under its own name, with the columns of its CSV, unrounded.
    """

    summary: pd.DataFrame
    search: pd.DataFrame
    ranking: pd.DataFrame
    comparisons: pd.DataFrame
    test_sets: pd.DataFrame
    test_set_comparisons: pd.DataFrame

    def __init__(
        self,
        folders: Sequence[Path],
        only: Collection[str] | None = None,
        *,
        study: Sequence[str] = (),
        exclude: Sequence[str] = (),
        against: Sequence[str] = (),
    ) -> None:
        selection = Selection(study, exclude, against, None if only is None else set(only))
        self.data = ReportData([folder.absolute() for folder in folders], selection)
        self._runs = list(_run_rows(self.data))

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name not in VIEWS:
            raise AttributeError(f"Results has no frame {name!r}. It has runs, curves(), {', '.join(VIEWS)}.")
        setattr(self, name, frame := to_frame(self.table(name)))
        return frame

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *VIEWS})

    def table(self, name: str) -> Table:
        return VIEWS[name](self.data)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row for each run, finished or not. A search's trials come last, without their scores."""
        return to_frame(Table("runs", "", self._runs, _RUN_COLUMNS, ()))

    def curves(self) -> pd.DataFrame:
        """One row for each run and logged step, read afresh. Held-out columns are filled at evaluations."""
        points = [
            row | point.model_dump()
            for run, row in zip(self.data.runs, self._runs, strict=True)
            if not run.spec.is_trial
            for point in learning_curve(run)
        ]
        return to_frame(Table("curves", "", points, _CURVE_COLUMNS, ()))

    def __repr__(self) -> str:
        states = Counter(row["state"] for row in self._runs)
        counts = listed(f"{count} {state}" for state, count in sorted(states.items())) or "no runs"
        heading, table = f"Results of {listed(map(str, self.data.folders))}: {counts}", self.table("summary")
        lines = [[column.heading for column in table.columns], *table.cells()] if table.rows else []
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        grid = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        frames = (f".{name}" for name in type(self).__annotations__ if self.table(name).rows)
        return "\n".join([heading, *grid, *table.notes, f"Frames: {listed(['.runs', *frames, '.curves()'])}"])


def write_tables(folders: Sequence[Path], out: Path) -> None:
    """Write all the tables of these folders under `out`/tables, as the end of a launch does."""
    write_views(ReportData(folders), out, after_work=True)


def _run_rows(data: ReportData) -> Iterator[Row]:
    """A run that several studies share names them all. `values` tells it from its model's other runs."""
    arms = defaultdict(list)
    for arm in on_held_out(data.means):
        for run in filter(None, (*arm["finished_runs"], *arm["unfinished_runs"], *arm["listing"].trials)):
            arms[run.folder].append(arm)
    for run, values in zip(data.runs, differing_values([run.spec for run in data.runs]), strict=True):
        spec, status, own = run.spec, run_status(run), arms[run.folder]
        # A trial's score is on validation images, and must not slip into a mean of these.
        measured = _MEASURED if spec.is_trial else _MEASURED | set(METRICS)
        yield {
            **{"run": spec.name, "suite": spec.suite, "model": spec.model.name, "seed": spec.seed},
            **{"steps": spec.steps, "lr": spec.budget.lr, "budget": spec.budget_id, "data": spec.data.name},
            **{"state": status.state, "date": status.date, "cause": run.failure and run.failure.cause},
            **(run.result.model_dump(include=measured) if run.result else {}),
            **cost_cells(run.result),
            "folder": str(run.folder),
            "trial": spec.is_trial,
            "study": listed(dict.fromkeys(arm["study"] for arm in own)),
            "values": values_text(values),
            "published": any(arm["published"] for arm in own),
        }
