"""Every run, whatever its budget: one row for each suite, budget and model."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dccbench.records.folder import StoredRun
from dccbench.report.stats.groups import Group, group_runs
from dccbench.report.stats.unlike import unlike_notes
from dccbench.report.tables.measured import COST_KEYS, MEASURED_COLUMNS, accuracy_cells, cost_cells
from dccbench.report.tables.table import COUNT, COUNT_OR_NONE, NUMBER, TEXT, Column, Table, text
from dccbench.spec.files import digest

KEYS = {
    **{"suite": TEXT, "model": TEXT, "seeds": COUNT, "top1": NUMBER, "top1_std": NUMBER, "top5": NUMBER},
    **COST_KEYS,
    **{"failed": COUNT, "unfinished": COUNT, "label": TEXT, "data": TEXT, "evaluated": COUNT_OR_NONE},
    **{"image_size": COUNT, "steps": COUNT, "batch_size": COUNT, "lr": NUMBER},
    **{"precision": TEXT, "budget": TEXT, "model_id": TEXT, "missing": COUNT, "unlike": TEXT},
}


def summary_table(runs: Sequence[StoredRun]) -> Table:
    groups = group_runs(runs, by_suite=True)
    rows = [_row(group) for group in groups]
    variants = Counter(model for model, _ in {(row["model"], row["model_id"]) for row in rows})
    budgets = {row["budget"]: row for row in rows}
    precisions = {
        key: sorted({row["precision"] for row in rows if row["budget"] == key} - {None}) for key in budgets
    }
    columns = (
        text("Suite", "suite"),
        Column(
            "Model",
            lambda row: row["model"] + (f" ({row['model_id']})" if variants[row["model"]] > 1 else ""),
            numeric=False,
        ),
        *MEASURED_COLUMNS,
        Column(
            "Budget",
            lambda row: row["budget"][:6] + (f" {row['precision']}" if precisions[row["budget"]][1:] else ""),
            numeric=False,
        ),
    )
    notes = [
        f"Budget {key[:6]}: {row['data']}, {row['image_size']} px, {row['steps']:,} steps of "
        + ", ".join([f"{row['batch_size']} images", f"lr {row['lr']:g}", *precisions[key]])
        + "."
        for key, row in budgets.items()
    ]
    if len(budgets) > 1:
        notes.append("Only rows with the same budget are comparable.")
    notes += unlike_notes((row["model"], row["unlike"]) for row in rows)
    return Table(
        "summary", "Accuracy (%) at the last step, as the mean over seeds", KEYS, rows, columns, notes
    )


def _row(group: Group) -> dict[str, Any]:
    spec, result = group.spec, next(iter(group.results), None)
    return {
        "suite": spec.suite,
        "model": spec.model.name,
        **accuracy_cells(group),
        **cost_cells(result),
        "label": spec.model.label,
        "data": spec.data.name,
        "evaluated": result and result.evaluated,
        "image_size": spec.budget.image_size,
        "steps": spec.steps,
        "batch_size": spec.budget.batch_size,
        "lr": spec.budget.lr,
        "model_id": digest(spec.model.identity())[:6],
    }
