"""Each model's accuracy on each further test set."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from dccbench.report.stats.further import FurtherSet
from dccbench.report.stats.intervals import paired_difference, sampling_margin
from dccbench.report.stats.unlike import differences, unlike_notes
from dccbench.report.tables.comparisons import MARGIN_COLUMN
from dccbench.report.tables.measured import TOP1_COLUMN
from dccbench.report.tables.table import COUNT, NUMBER, TEXT, Column, Row, Table, number, text

KEYS = {
    **{"test_set": TEXT, "suite": TEXT, "model": TEXT, "seeds": COUNT},
    **dict.fromkeys(("top1", "top1_std", "low", "high", "test_set_margin", "top5", "held_out_top1"), NUMBER),
    **{"evaluated": COUNT, "unscored": COUNT},
    **dict.fromkeys(("precision", "budget", "fingerprint", "unlike"), TEXT),
}
NOTE = (
    "Accuracy is in percent, as the mean ± standard deviation, with a 95% t interval over seeds. "
    "Test set is the 95% margin from the choice of images. "
    "Held-out is the same seeds' top-1 on their own held-out split."
)


def further_table(further_sets: Sequence[FurtherSet]) -> Table:
    rows = [
        _row(further, name)
        for further in further_sets
        for name, group in further.study.groups.items()
        if group.finished
    ]
    studies = {further.study.key: further.study for further in further_sets}
    columns = [
        text("Scored on", "test_set"),
        *([text("Budget", "study")] if len(studies) > 1 else []),
        text("Model", "model"),
        TOP1_COLUMN,
        Column("95% interval", lambda r: "" if r["low"] is None else f"{r['low']:.2f} to {r['high']:.2f}"),
        MARGIN_COLUMN,
        number("Top-5", "top5", ".2f"),
        number("Held-out", "held_out_top1", ".2f"),
        Column("Seeds", _show_seeds),
        number("Images", "evaluated", ","),
    ]
    notes = [
        NOTE,
        *(f"Budget {key}: {study.scale}." for key, study in studies.items()),
        *(note for further in further_sets for note in _order_note(further)),
        *unlike_notes((f"{row['model']} on {row['test_set']}", row["unlike"]) for row in rows),
    ]
    return Table("test_sets", "Accuracy on further test sets", KEYS, rows, columns, notes)


def _order_note(further: FurtherSet) -> list[str]:
    orders = " and ".join(sorted({scores.class_order for scores in further.by_run.values()} - {"names"}))
    return (
        [f"Scores on {further.name} rest on the class order {orders}, not on matching names."]
        if orders
        else []
    )


def _show_seeds(row: Row) -> str:
    return str(row["seeds"]) + (f" ({row['unscored']} not scored)" if row["unscored"] else "")


def _row(further: FurtherSet, model: str) -> dict[str, Any]:
    study, group = further.study, further.study.groups[model]
    runs = further.scored(group.finished)
    row = dict.fromkeys(KEYS) | {
        "test_set": further.name,
        "suite": study.suites,
        "model": model,
        "seeds": len(runs),
        "evaluated": further.images,
        "unscored": len(group.finished) - len(runs),
        "precision": study.precision,
        "budget": study.spec.budget_id,
        "fingerprint": further.fingerprint,
        "unlike": differences(further.conditions(runs)),
        "study": study.key,
    }
    if not runs:
        return row
    scores = [further.of(run) for run in runs]
    top1 = paired_difference([each.top1 for each in scores], 100 / further.images)
    if top1.interval:
        low, high = top1.interval
        row |= {"top1_std": statistics.stdev(top1.by_seed), "low": max(low, 0.0), "high": min(high, 100.0)}
    return row | {
        "top1": top1.mean,
        "test_set_margin": sampling_margin(100 * np.mean([each.correct.flags() for each in scores], axis=0)),
        "top5": statistics.fmean(each.top5 for each in scores),
        "held_out_top1": statistics.fmean(run.result.top1 for run in runs if run.result),
    }
