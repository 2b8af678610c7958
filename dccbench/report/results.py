"""Runs, means and comparisons as pandas frames. docs/tables.md describes their columns."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dccbench.report.evidence import Evidence, Means
from dccbench.report.progress import learning_curve
from dccbench.report.tables import runs
from dccbench.report.tables.table import COUNT, NUMBER, Row, Table
from dccbench.spec.suite import Suite

if TYPE_CHECKING:
    import pandas as pd

_CURVE_KEYS = {
    **{key: runs.KEYS[key] for key in ("run", "suite", "model", "seed", "state", "budget")},
    "step": COUNT,
    **dict.fromkeys(("epoch", "loss", "lr", "grad_norm", "images_per_second"), NUMBER),
    **dict.fromkeys(("held_out_loss", "top1", "top5"), NUMBER),
}


class Results:
    """The runs in some output folders, as they stood when this was made.

    `only` picks one launch's runs by name, and its `suite` tells its study from others that share them.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        only: Collection[str] | None = None,
        suite: Suite | None = None,
        against: Sequence[str] = (),
    ) -> None:
        # Of the whole folders, which is what their tables show.
        self.evidence = Evidence([folder.absolute() for folder in folders], against)
        self._own = self.evidence if only is None else Means(self.evidence.sources.launched(only, suite))
        self._runs = runs.run_rows(self._own.runs)

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """One row for each run, finished or not. A search's trials come last, without their scores."""
        return _frame(runs.KEYS, self._runs)

    @cached_property
    def summary(self) -> "pd.DataFrame":
        """Means over seeds, as in summary.csv."""
        return _table_frame(self._own.summary)

    @cached_property
    def search(self) -> "pd.DataFrame":
        """One row for each trial, as in search.csv."""
        return _table_frame(self._own.search)

    @cached_property
    def ranking(self) -> "pd.DataFrame":
        """Tuned models from best to worst, with the published ones, as in ranking.csv."""
        return _table_frame(self._own.ranking)

    @cached_property
    def comparisons(self) -> "pd.DataFrame":
        """Differences paired by seed, as in comparisons.csv."""
        return _table_frame(self._own.comparisons)

    @cached_property
    def test_sets(self) -> "pd.DataFrame":
        """Means on the further test sets that `eval` has scored, as in test_sets.csv."""
        return _table_frame(self._own.further)

    @cached_property
    def test_set_comparisons(self) -> "pd.DataFrame":
        return _table_frame(self._own.further_comparisons)

    def curves(self) -> "pd.DataFrame":
        """One row for each run and logged step, read afresh. Held-out columns are filled at evaluations."""
        points = (
            row | point.model_dump()
            for run, row in zip(self._own.runs, self._runs, strict=True)
            if not run.spec.is_trial
            for point in learning_curve(run)
        )
        return _frame(_CURVE_KEYS, points)

    def __repr__(self) -> str:
        states = Counter(row["state"] for row in self._runs)
        counts = ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "no runs"
        heading = f"Results of {', '.join(map(str, self.evidence.folders))}: {counts}"
        table = self._own.summary
        lines = [[column.heading for column in table.columns], *table.cells()] if table.rows else []
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        grid = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        more = ".search, .ranking, " if self._own.ranking.rows else ""
        more += ".test_sets, .test_set_comparisons, " if self._own.further_sets else ""
        frames = f"Frames: .runs, .summary, .comparisons, {more}.curves()"
        return "\n".join([heading, *grid, *table.notes, frames])


def _table_frame(table: Table) -> "pd.DataFrame":
    assert isinstance(table.keys, Mapping), "only a table with dtypes is a frame"
    return _frame(table.keys, table.rows)


def _frame(dtypes: Mapping[str, str], rows: Iterable[Row]) -> "pd.DataFrame":
    import pandas as pd  # slow to import, and the command line needs no frame

    return pd.DataFrame(
        [[row[key] for key in dtypes] for row in rows], columns=list(dtypes), dtype=object
    ).astype(dtypes)
