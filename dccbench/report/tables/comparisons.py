"""Every study's differences between models."""

from collections.abc import Sequence
from typing import Any

from dccbench.report.stats.comparisons import Comparison, compare
from dccbench.report.stats.further import FurtherSet
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import marked, unlike_notes
from dccbench.report.tables.table import COUNT, NUMBER, TEXT, Column, Row, Table, text

KEYS = {
    **dict.fromkeys(("suite", "question", "comparison"), TEXT),
    **dict.fromkeys(("difference", "low", "high"), NUMBER),
    **{"seeds": COUNT, "verdict": TEXT, "test_set_margin": NUMBER},
    **dict.fromkeys(("absent", "models", "precision", "budget", "model", "against", "unlike"), TEXT),
}
NOTE = (
    "Differences are in points of top-1, paired by seed, with a 95% t interval over seeds. The verdict is on "
    "what is named first. Test set is the 95% margin from the choice of held-out images. "
    "Intervals are not widened for the number of comparisons."
)
FURTHER_KEYS = {"test_set": TEXT, **KEYS, "fingerprint": TEXT}
MARGIN_COLUMN = Column("Test set", lambda row: "" if (m := row["test_set_margin"]) is None else f"± {m:.2f}")


def comparisons_table(studies: Sequence[Study]) -> Table:
    rows = [_row(study, comparison) for study in studies for comparison in compare(study)]
    title = "Differences between models under one budget"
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
    return [
        *([text("Budget", "study")] if len({row["study"] for row in rows}) > 1 else []),
        text("Comparison", "comparison"),
        Column("Difference", lambda row: marked(row["mean_text"], row["unlike"])),
        Column("95% interval", lambda row: row["interval_text"]),
        Column("Seeds", lambda row: str(row["seeds"])),
        MARGIN_COLUMN,
        text("Verdict", "verdict"),
        *([text("Left out", "absent")] if any(row["absent"] for row in rows) else []),
    ]


def _notes(rows: Sequence[Row]) -> list[str]:
    budgets = dict.fromkeys(f"Budget {row['study']}: {row['scale']}." for row in rows)
    return [NOTE, *budgets, *unlike_notes((row["comparison"], row["unlike"]) for row in rows)]


def _row(study: Study, comparison: Comparison) -> dict[str, Any]:
    contrast, difference = comparison.contrast, comparison.difference
    low, high = difference.interval or (None, None)
    model, against = contrast.weights if len(contrast.weights) == 2 else (None, None)
    return {
        "suite": study.suites,
        "question": str(contrast.question),
        "comparison": contrast.name,
        "difference": difference.mean,
        "low": low,
        "high": high,
        "seeds": len(difference.by_seed),
        "verdict": difference.verdict,
        "test_set_margin": comparison.test_set_margin,
        "absent": "; ".join(comparison.absent),
        "models": ", ".join(f"{name} × {weight:g}" for name, weight in contrast.weights.items()),
        "precision": study.precision,
        "budget": study.spec.budget_id,
        "model": model,
        "against": against,
        "unlike": comparison.unlike,
        "study": study.key,
        "scale": study.scale,
        "mean_text": comparison.mean_text,
        "interval_text": comparison.interval_text,
    }
