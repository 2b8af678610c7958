"""Each model's accuracy on each further test set."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from dccbench.report.stats.further import FurtherSet
from dccbench.report.stats.groups import Group
from dccbench.report.stats.intervals import paired_difference, sampling_margin
from dccbench.report.stats.marks import Symbol, marks_on
from dccbench.report.stats.unlike import differences
from dccbench.report.stats.values import values_text
from dccbench.report.tables.comparisons import MARGIN_COLUMN
from dccbench.report.tables.measured import INTERVAL_COLUMN, TOP1_COLUMN, row_notes, score_column
from dccbench.report.tables.table import COUNT, NUMBER, TEXT, Column, Row, Table, number, spare, text

KEYS = {
    **{"test_set": TEXT, "suite": TEXT, "model": TEXT, "seeds": COUNT},
    **dict.fromkeys(("top1", "top1_std", "low", "high", "test_set_margin", "top5", "held_out_top1"), NUMBER),
    **{"evaluated": COUNT, "unscored": COUNT},
    **dict.fromkeys(("precision", "budget", "fingerprint", "unlike", "label", "study", "values"), TEXT),
}
NOTE = (
    "Accuracy is in percent, as the mean ± standard deviation, with a 95% t interval over seeds. "
    "Test set is the 95% margin from the choice of images. "
    "Held-out is the same seeds' top-1 on their own held-out split."
)


def further_table(further_sets: Sequence[FurtherSet]) -> Table:
    rows = [
        _row(further, group)
        for further in further_sets
        for group in further.study.groups
        if group.finished and not group.is_published
    ]
    studies = {further.study.key: further.study for further in further_sets}
    columns = [
        text("Scored on", "test_set"),
        *([text("Study", "key")] if len(studies) > 1 else []),
        text("Model", "title"),
        TOP1_COLUMN,
        INTERVAL_COLUMN,
        MARGIN_COLUMN,
        score_column("Top-5", "top5"),
        score_column("Held-out", "held_out_top1"),
        Column("Seeds", _show_seeds),
        spare(number("Images", "evaluated", ",")),
    ]
    notes = [
        NOTE,
        *(study.note for study in studies.values()),
        *(note for further in further_sets for note in _order_note(further)),
        *row_notes(rows),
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


def _row(further: FurtherSet, group: Group) -> dict[str, Any]:
    study, runs = further.study, further.scored(group.finished)
    unlike = differences(further.conditions(runs), hashes=not study.by_label)
    marks = [mark for mark in group.marks if mark.symbol != Symbol.UNLIKE]
    row = dict.fromkeys(KEYS) | {
        "test_set": further.name,
        "suite": study.suites,
        "model": group.name,
        "seeds": len(runs),
        "evaluated": further.images,
        "unscored": len(group.finished) - len(runs),
        "precision": group.precision,
        "budget": group.budget_id,
        "fingerprint": further.fingerprint,
        "unlike": unlike,
        "label": group.spec.model.label,
        "study": study.name,
        "values": values_text(group.values),
        "key": study.tag,
        "group": group,
        "further": further,
        "title": group.title,
        "marks": [*marks_on(f"{group.title} on {further.name}", {Symbol.UNLIKE: unlike}), *marks],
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
