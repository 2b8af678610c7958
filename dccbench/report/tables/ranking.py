"""A study's models from best to worst, with the published ones that the user did not run."""

from collections.abc import Sequence
from typing import Any

from dccbench.report.stats.groups import Group
from dccbench.report.stats.intervals import paired_difference
from dccbench.report.stats.studies import Study
from dccbench.report.stats.values import values_text
from dccbench.report.tables.measured import (
    CAVEAT_KEYS,
    COST_KEYS,
    GAP_COLUMN,
    GAP_NOTE,
    INTERVAL_COLUMN,
    accuracy_cells,
    cost_cells,
    measured_columns,
    row_notes,
)
from dccbench.report.tables.table import (
    COUNT,
    COUNT_OR_NONE,
    FLAG,
    NUMBER,
    TEXT,
    Exact,
    Table,
    if_any,
    number,
    text,
)

KEYS = {
    **{"suite": TEXT, "rank": COUNT_OR_NONE, "model": TEXT, "label": TEXT},
    **dict.fromkeys(("top1", "low", "high", "top1_std"), NUMBER),
    **{"seeds": COUNT, "failed": COUNT, "lr": NUMBER, "values": TEXT, "at_edge": TEXT},
    **COST_KEYS,
    **{"match_gap": NUMBER, "published": FLAG},
    **dict.fromkeys(("hardware", "precision", "study", "unlike"), TEXT),
    **CAVEAT_KEYS,
}
NOTE = (
    "Accuracy is in percent at the last step, as the mean ± standard deviation, with a 95% t interval over "
    "seeds. Ranks follow the means: the comparisons say which models can be told apart."
)


def score_interval(study: Study, group: Group) -> tuple[float, float] | None:
    scores = [result.top1 for result in group.results]
    interval = paired_difference(scores, 100 / study.spec.data.held_out_images).interval
    return interval and (max(interval[0], 0.0), min(interval[1], 100.0))


def ranking_table(studies: Sequence[Study]) -> Table:
    return scores_table([study for study in studies if study.has_ranking])


def scores_table(ranked: Sequence[Study]) -> Table:
    rows = [_row(study, group) for study in ranked for group in study.ranked]
    top1, _, *others = measured_columns(rows)
    columns = (
        *([text("Study", "key")] if len(ranked) > 1 else []),
        number("Rank", "rank", "d"),
        text("Model", "title"),
        *if_any(rows, "values", text("Values", "values")),
        *(top1, INTERVAL_COLUMN, *others),
        *if_any(rows, "match_gap", GAP_COLUMN),
    )
    notes = [NOTE, *(study.note for study in ranked)]
    notes += [*([GAP_NOTE] if GAP_COLUMN in columns else []), *row_notes(rows)]
    return Table("ranking", "The ranking", KEYS, rows, columns, notes)


def _row(study: Study, group: Group) -> dict[str, Any]:
    low, high = score_interval(study, group) or (None, None)
    top1 = group.top1
    is_open = bool(study.rule.search and "lr" in study.rule.search.axes and not group.chosen)
    return {
        "suite": study.suites,
        "rank": None if top1 is None else 1 + sum((other.top1 or 0) > top1 + 1e-9 for other in study.groups),
        "model": group.name,
        "label": group.spec.model.label,
        **accuracy_cells(group, group.title),
        **cost_cells(group.cost, group.title),
        "low": low,
        "high": high,
        "lr": None if is_open else Exact(group.spec.budget.lr),
        "values": values_text(study.settled(group)),
        "at_edge": group.at_edge,
        "match_gap": study.match_gap(group),
        "published": group.is_published,
        "hardware": group.hardware,
        "study": study.name,
        "key": study.tag,
        "title": group.model_title,
    }
