"""The measured cells that the summary and the paper's tables share."""

from collections.abc import Sequence
from typing import Any

from dccbench.records.costs import ModelCost
from dccbench.records.formats import Cost, Result
from dccbench.report.stats.groups import Group
from dccbench.report.stats.marks import Symbol, mark_notes, marked, marks_on
from dccbench.report.tables.table import COUNT_OR_NONE, NUMBER, TEXT, Column, Row, decimals_for, number, spare

COST_KEYS = {"params": COUNT_OR_NONE, "gmacs": NUMBER, "gmacs_without_fft": NUMBER}
CAVEAT_KEYS = {"regularisation": TEXT, "macs_note": TEXT}


def accuracy_cells(group: Group | None, subject: str) -> dict[str, Any]:
    return {
        "seeds": len(group.results) if group else None,
        "top1": group and group.top1,
        "top1_std": group and group.top1_std,
        "top5": group and group.top5,
        "failed": len(group.failed_seeds) if group else None,
        "unfinished": len(group.unfinished_seeds) if group else None,
        "missing": len(group.missing_seeds) if group else None,
        "precision": group and group.precision,
        "budget": group and group.budget_id,
        "unlike": group and group.unlike,
        "regularisation": group and group.regularisation,
        "group": group,
        "marks": group.marks_as(subject) if group else (),
    }


def cost_cells(cost: Result | Cost | ModelCost | None, subject: str) -> dict[str, Any]:
    return {
        "params": cost and cost.params,
        "gmacs": cost and cost.macs / 1e9,
        "gmacs_without_fft": cost and cost.macs_without_fft / 1e9,
        "macs_note": cost and cost.macs_note,
        "count_marks": marks_on(subject, {Symbol.COUNT: cost.macs_note if cost else ""}),
    }


def model_cells(group: Group | None, counted: ModelCost | None, subject: str) -> dict[str, Any]:
    """A bundled model's row. `counted` is for its file as it is now, which a run may be older than."""
    cost = group.cost if group and not group.is_bundled else counted
    return accuracy_cells(group, subject) | cost_cells(cost, subject)


def row_notes(rows: Sequence[Row]) -> list[str]:
    return mark_notes(mark for row in rows for mark in (*row["marks"], *row.get("count_marks", ())))


def _show_top1(row: Row) -> str:
    if row["top1"] is None:
        return ""
    spread = "" if row["top1_std"] is None else f" ± {row['top1_std']:.2f}"
    return marked(f"{row['top1']:.2f}{spread}", row["marks"])


def _show_seeds(row: Row) -> str:
    absent = ", ".join(f"{row[kind]} {kind}" for kind in ("failed", "unfinished", "missing") if row[kind])
    return "" if row["seeds"] is None else f"{row['seeds']}{f' ({absent})' if absent else ''}"


def score_column(heading: str, key: str) -> Column:
    """A further mean of a row. Its top-1 has every mark, but no mean may hide that seeds failed."""

    def show(row: Row) -> str:
        failed = (mark for mark in row["marks"] if mark.symbol == Symbol.FAILED)
        return "" if row[key] is None else marked(f"{row[key]:.2f}", failed)

    return Column(heading, show)


def measured_columns(rows: Sequence[Row]) -> tuple[Column, ...]:
    decimals = decimals_for((row["gmacs"] for row in rows), 3)

    def show_gmacs(row: Row) -> str:
        return "" if row["gmacs"] is None else marked(f"{row['gmacs']:.{decimals}f}", row["count_marks"])

    return (
        TOP1_COLUMN,
        spare(score_column("Top-5", "top5")),
        Column("Seeds", _show_seeds),
        number("Params (M)", "params", ".2f", 1e-6),
        Column("GMACs", show_gmacs),
    )


GAP_COLUMN = Column(
    "Gap", lambda row: "" if row["match_gap"] is None else f"{row['match_gap']:+z.1f}%".replace("-", "−")
)
INTERVAL_COLUMN = Column(
    "95% interval", lambda row: "" if row["low"] is None else f"{row['low']:.2f} to {row['high']:.2f}"
)
GAP_NOTE = "Gap is how far a model's count lies from the one that it was matched to."
TOP1_COLUMN = Column("Top-1", _show_top1, is_score=True)
