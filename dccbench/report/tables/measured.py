"""The measured cells that the summary and the paper's tables share."""

from typing import Any

from dccbench.records.costs import ModelCost
from dccbench.records.formats import Result
from dccbench.report.stats.groups import Group
from dccbench.report.stats.unlike import marked
from dccbench.report.tables.table import COUNT_OR_NONE, NUMBER, Column, Row, number

COST_KEYS = {"params": COUNT_OR_NONE, "gmacs": NUMBER, "gmacs_without_fft": NUMBER}


def accuracy_cells(group: Group | None) -> dict[str, Any]:
    return {
        "seeds": len(group.results) if group else None,
        "top1": group and group.top1,
        "top1_std": group and group.top1_std,
        "top5": group and group.top5,
        "failed": len(group.failed_seeds) if group else None,
        "unfinished": len(group.unfinished_seeds) if group else None,
        "missing": len(group.missing_seeds) if group else None,
        "precision": group and group.precision,
        "budget": group and group.spec.budget_id,
        "unlike": group and group.unlike,
    }


def cost_cells(cost: Result | ModelCost | None) -> dict[str, Any]:
    return {
        "params": cost and cost.params,
        "gmacs": cost and cost.macs / 1e9,
        "gmacs_without_fft": cost and cost.macs_without_fft / 1e9,
    }


def _show_top1(row: Row) -> str:
    if row["top1"] is None:
        return ""
    spread = "" if row["top1_std"] is None else f" ± {row['top1_std']:.2f}"
    return marked(f"{row['top1']:.2f}{spread}", row["unlike"])


def _show_seeds(row: Row) -> str:
    absent = ", ".join(f"{row[kind]} {kind}" for kind in ("failed", "unfinished", "missing") if row[kind])
    return "" if row["seeds"] is None else f"{row['seeds']}{f' ({absent})' if absent else ''}"


TOP1_COLUMN = Column("Top-1", _show_top1)
MEASURED_COLUMNS = (
    TOP1_COLUMN,
    number("Top-5", "top5", ".2f"),
    Column("Seeds", _show_seeds),
    number("Params (M)", "params", ".2f", 1e-6),
    number("GMACs", "gmacs", "#.4g"),
)
