"""One row for each run, finished or not."""

from collections.abc import Sequence
from typing import Any

from dccbench.records.folder import StoredRun
from dccbench.report.progress import state_of
from dccbench.report.tables.measured import COST_KEYS, cost_cells
from dccbench.report.tables.table import COUNT, FLAG, NUMBER, TEXT

_MEASURED = {
    **dict.fromkeys(("top1", "top5", "train_loss", "images_per_second", "wall_time_s"), NUMBER),
    "precision": TEXT,
}
KEYS = {
    **{"run": TEXT, "suite": TEXT, "model": TEXT, "seed": COUNT, "state": TEXT},
    **_MEASURED,
    **COST_KEYS,
    **{"steps": COUNT, "lr": NUMBER, "budget": TEXT, "cause": TEXT},
    "folder": "object",  # a path need not be UTF-8, which pandas' text must be
    "trial": FLAG,
}


def run_rows(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    return [
        {
            "run": run.spec.name,
            "suite": run.spec.suite,
            "model": run.spec.model.name,
            "seed": run.spec.seed,
            "state": state_of(run),
            **{key: run.result and getattr(run.result, key) for key in _MEASURED},
            **cost_cells(run.result, run.spec.name),
            # A trial's score is on validation images, and must not slip into a mean of these.
            **(dict.fromkeys(("top1", "top5")) if run.spec.is_trial else {}),
            "steps": run.spec.steps,
            "lr": run.spec.budget.lr,
            "budget": run.spec.budget_id,
            "cause": run.failure and run.failure.cause,
            "folder": str(run.folder),
            "trial": run.spec.is_trial,
        }
        for run in runs
    ]
