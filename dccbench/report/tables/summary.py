"""Every run of the user's, whatever its budget: one row for each suite, budget and model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dccbench.report.stats.groups import Group, group_runs, named, network_values
from dccbench.report.stats.sources import Sources
from dccbench.report.stats.studies import Study
from dccbench.report.stats.values import values_text
from dccbench.report.tables.measured import (
    CAVEAT_KEYS,
    COST_KEYS,
    GAP_COLUMN,
    GAP_NOTE,
    accuracy_cells,
    cost_cells,
    measured_columns,
    row_notes,
)
from dccbench.report.tables.settings import add_settings
from dccbench.report.tables.table import COUNT, COUNT_OR_NONE, NUMBER, TEXT, Exact, Table, if_any, text
from dccbench.spec.study import Point

KEYS = {
    **{"suite": TEXT, "model": TEXT, "seeds": COUNT, "top1": NUMBER, "top1_std": NUMBER, "top5": NUMBER},
    **COST_KEYS,
    **{"failed": COUNT, "unfinished": COUNT, "label": TEXT, "data": TEXT, "evaluated": COUNT_OR_NONE},
    **{"image_size": COUNT, "steps": COUNT, "batch_size": COUNT, "lr": NUMBER},
    **{"precision": TEXT, "budget": TEXT, "model_id": TEXT, "missing": COUNT, "unlike": TEXT},
    **{"study": TEXT, "values": TEXT, "at_edge": TEXT, "match_gap": NUMBER},
    **CAVEAT_KEYS,
}


def summary_table(sources: Sources, studies: Sequence[Study]) -> Table:
    by_label = any(study.by_label for study in studies)
    of_budget = {study.spec.budget_id: study for study in studies if not study.record}
    plain = [found for found in sources.studies if found.has_one_budget]
    # An arm with no finished run is in its study once for each precision.
    arms = {
        (study.name, group.network, group.title, group.precision): (study, group)
        for study in studies
        for group in study.groups
        if study.record and not group.is_published
    }
    pairs = [(of_budget[g.spec.budget_id], g) for g in group_runs(sources.by_budget, plain, by_suite=True)]
    pairs += arms.values()
    pairs.sort(key=lambda pair: (not pair[1].is_own, pair[1].spec.suite, pair[0].name))
    groups = named([group for _, group in pairs], by_label=by_label)
    pairs = list(zip((study for study, _ in pairs), groups, strict=True))
    rows = [_row(study, group) for study, group in pairs]
    varied = {key for study in studies for key in study.rule.varied_keys}
    keys = add_settings(KEYS, rows, varied, [_settings(study, group) for study, group in pairs])
    shown = {study.name: study for study, _ in pairs}
    precisions = {
        name: sorted({r["precision"] for r in rows if r["study"] == name} - {None}) for name in shown
    }
    for row in rows:
        row["key"] += f" {row['precision']}" if row["precision"] and precisions[row["study"]][1:] else ""
    has_records = any(study.record for study in shown.values())
    columns = (
        *([] if by_label else [text("Suite", "suite")]),
        text("Model", "title"),
        *if_any(rows, "values", text("Values", "values")),
        *measured_columns(rows),
        *if_any(rows, "match_gap", GAP_COLUMN),
        *if_any(rows, "key", text("Study" if has_records or by_label else "Budget", "key")),
    )
    notes = [_describe(study, precisions[name]) for name, study in shown.items()]
    if len(shown) > 1:
        shared = "study" if by_label else "study or budget" if has_records else "budget"
        notes.append(f"Only rows with the same {shared} are comparable.")
    notes += [*([GAP_NOTE] if GAP_COLUMN in columns else []), *row_notes(rows), *sources.notes]
    return Table(
        "summary", "Accuracy (%) at the last step, as the mean over seeds", keys, rows, columns, notes
    )


def _short_name(study: Study) -> str:
    return study.letter if study.by_label else study.name.rpartition("-")[2][:6]


def _describe(study: Study, precisions: Sequence[str]) -> str:
    if study.by_label:
        return replace(study, tag=study.letter, precision=" and ".join(precisions)).note
    if study.record:
        return f"Study {_short_name(study)}: {study.heading}."
    spec, budget = study.spec, study.spec.budget
    parts = [spec.data.name, f"{budget.image_size} px", f"{spec.steps:,} steps of {budget.batch_size} images"]
    return f"Budget {study.name}: {', '.join([*parts, f'lr {budget.lr:g}', *precisions])}."


def _settings(study: Study, group: Group) -> Point:
    """A searched key has no value until the search has chosen one."""
    budget = group.spec.budget.model_dump(mode="json") | {"steps": group.spec.steps}
    searched = study.rule.search.axes if study.rule.search else {}
    return network_values(group) | budget | dict.fromkeys(searched) | group.values | group.chosen


def _row(study: Study, group: Group) -> dict[str, Any]:
    spec, result = group.spec, next(iter(group.results), None)
    return {
        "suite": spec.suite,
        "model": spec.model.name,
        **accuracy_cells(group, group.title),
        **cost_cells(group.cost, group.title),
        "label": spec.model.label,
        "data": spec.data.name,
        "evaluated": result and result.evaluated,
        "image_size": spec.budget.image_size,
        "steps": spec.steps,
        "batch_size": spec.budget.batch_size,
        "lr": Exact(spec.budget.lr),
        "model_id": group.network[:6],
        "study": study.name,
        "values": ", ".join(filter(None, [study.differing, values_text(study.settled(group))])),
        "at_edge": group.at_edge,
        "match_gap": study.match_gap(group),
        "title": group.model_title,
        "key": _short_name(study),
    }
