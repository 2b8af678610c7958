"""Every study's differences between models."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from dccbench.report.stats.comparisons import Comparison, compare
from dccbench.report.stats.further import FurtherSet
from dccbench.report.stats.marks import marked
from dccbench.report.stats.studies import Study
from dccbench.report.stats.values import values_text
from dccbench.report.tables.measured import row_notes
from dccbench.report.tables.table import (
    COUNT,
    COUNT_OR_NONE,
    NUMBER,
    TEXT,
    Column,
    Row,
    Table,
    decimals_for,
    if_any,
    number,
    spare,
    text,
)

KEYS = {
    **dict.fromkeys(("suite", "question", "comparison"), TEXT),
    **dict.fromkeys(("difference", "low", "high"), NUMBER),
    **{"seeds": COUNT, "verdict": TEXT, "test_set_margin": NUMBER},
    **dict.fromkeys(("absent", "models", "precision", "budget", "model", "against", "unlike"), TEXT),
    **{"adjusted_verdict": TEXT, "p": NUMBER, "adjusted_p": NUMBER, "margin": NUMBER},
    **{"seeds_needed": COUNT_OR_NONE, "params": COUNT_OR_NONE, "against_params": COUNT_OR_NONE},
    **{"gmacs": NUMBER, "against_gmacs": NUMBER},
    **dict.fromkeys(("study", "values", "against_values", "caveats"), TEXT),
}
NOTE = (
    "Differences are in points of top-1, paired by seed, each with its own 95% t interval over seeds. The "
    "verdict is on what is named first, and is adjusted for the study's number of comparisons (Holm), so it "
    "can be open where the interval leaves out zero. Seeds needed would settle it if the difference and its "
    "spread stayed as they are. Test set is the 95% margin from the choice of held-out images."
)
FURTHER_KEYS = {"test_set": TEXT, **KEYS, "fingerprint": TEXT}
MARGIN_COLUMN = Column("Test set", lambda row: "" if (m := row["test_set_margin"]) is None else f"± {m:.2f}")


def comparisons_table(studies: Sequence[Study]) -> Table:
    rows = [_row(study, comparison) for study in studies for comparison in compare(study)]
    title = "Differences between models on equal terms"
    return Table("comparisons", title, KEYS, rows, _columns(rows), _notes(rows))


def further_comparisons_table(further_sets: Sequence[FurtherSet]) -> Table:
    rows = [
        _row(further.study, comparison) | {"test_set": further.name, "fingerprint": further.fingerprint}
        for further in further_sets
        for comparison in compare(further.study, further)
    ]
    title, columns = "Differences on further test sets", [text("Scored on", "test_set"), *_columns(rows)]
    return Table("test_set_comparisons", title, FURTHER_KEYS, rows, columns, _notes(rows))


def _columns(rows: Sequence[Row]) -> list[Column]:
    params, gmacs = _both_sides(rows, "params", 1e-6), _both_sides(rows, "gmacs", 1)
    return [
        *([text("Study", "key")] if len({row["key"] for row in rows}) > 1 else []),
        text("Comparison", "comparison"),
        Column("Difference", lambda row: marked(row["mean_text"], row["marks"])),
        Column("95% interval", lambda row: row["interval_text"]),
        Column("Seeds", lambda row: str(row["seeds"])),
        MARGIN_COLUMN,
        text("Verdict", "verdict_text"),
        *if_any(rows, "seeds_needed", number("Seeds needed", "seeds_needed", ",")),
        spare(Column("Params (M)", params)),
        spare(Column("GMACs", lambda row: marked(gmacs(row), row["count_marks"]))),
        *if_any(rows, "absent", spare(text("Left out", "absent"))),
    ]


def _both_sides(rows: Sequence[Row], key: str, scale: float) -> Callable[[Row], str]:
    def sides(row: Row) -> list[float]:
        both = (row[key], row[f"against_{key}"])
        return [] if None in both else [side * scale for side in both]

    decimals = decimals_for((side for row in rows for side in sides(row)), 3)
    return lambda row: " / ".join(f"{side:.{decimals}f}" for side in sides(row))


def _notes(rows: Sequence[Row]) -> list[str]:
    return [NOTE, *dict.fromkeys(row["study_note"] for row in rows), *row_notes(rows)]


def _side_counts(comparison: Comparison, sign: int) -> tuple[int, float] | tuple[None, None]:
    """Return parameters and GMACs. A side of several models has their weighted mean."""
    side = [(group.cost, abs(weight)) for group, weight in comparison.question.terms if weight * sign > 0]
    if len(costs := [cost for cost, _ in side if cost]) < len(side):
        return None, None
    weights = [weight for _, weight in side]
    params = statistics.fmean([cost.params for cost in costs], weights)
    return round(params), statistics.fmean([cost.macs for cost in costs], weights) / 1e9


def _row(study: Study, comparison: Comparison) -> dict[str, Any]:
    question, difference, judgement = comparison.question, comparison.difference, comparison.judgement
    low, high = difference.interval or (None, None)
    groups = [group for group, _ in sorted(question.terms, key=lambda term: -term[1])]
    is_pair = [abs(weight) for _, weight in question.terms] == [1, 1]
    budgets = {group.budget_id for group in groups}
    (params, gmacs), (against_params, against_gmacs) = (_side_counts(comparison, sign) for sign in (1, -1))
    row = {
        "suite": study.suites,
        "question": question.text,
        "comparison": question.name,
        "difference": difference.mean,
        "low": low,
        "high": high,
        "seeds": len(difference.by_seed),
        "verdict": difference.verdict,
        "test_set_margin": comparison.test_set_margin,
        "absent": "; ".join(comparison.absent),
        "models": ", ".join(f"{group.name} × {weight:g}" for group, weight in question.terms),
        "precision": study.precision,
        "budget": budgets.pop() if len(budgets) == 1 else None,
        "model": groups[0].name if is_pair else None,
        "against": groups[1].name if is_pair else None,
        "unlike": comparison.unlike,
        "adjusted_verdict": judgement.verdict,
        "p": judgement.p,
        "adjusted_p": judgement.adjusted_p,
        "margin": question.margin,
        "seeds_needed": judgement.seeds_needed,
        **{"params": params, "against_params": against_params},
        **{"gmacs": gmacs, "against_gmacs": against_gmacs},
        "study": study.name,
        "values": values_text(groups[0].values | (groups[0].chosen if is_pair else {})),
        "against_values": values_text(groups[-1].values | (groups[-1].chosen if is_pair else {})),
        "key": study.tag,
        "study_note": study.note,
        "mean_text": comparison.mean_text,
        "interval_text": comparison.interval_text,
        "verdict_text": comparison.verdict_text,
        "marks": comparison.marks,
        "count_marks": [mark for group in groups for mark in group.count_marks],
    }
    return row | {"caveats": " ".join(row_notes([row]))}
