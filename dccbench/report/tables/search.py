"""Every trial of every search. Nothing here may depend on the test split, as a study's name does."""

from collections.abc import Iterator, Sequence
from typing import Any

from dccbench.report.progress import state_of
from dccbench.report.stats.groups import Group
from dccbench.report.stats.marks import Symbol, marked, marks_on
from dccbench.report.stats.studies import Study
from dccbench.report.stats.values import values_text
from dccbench.report.tables.measured import row_notes
from dccbench.report.tables.settings import add_settings
from dccbench.report.tables.table import FLAG, NUMBER, TEXT, Column, Row, Table, if_any, text

KEYS = {
    **{"suite": TEXT, "model": TEXT, "lr": NUMBER, "validation_top1": NUMBER, "chosen": FLAG},
    **dict.fromkeys(("state", "at_edge", "label", "values"), TEXT),
}
NOTE = (
    "Accuracy is in percent on validation images, at the last step. No trial reads the test split. "
    "A trial that diverged has lost, and a model's choice waits for all of its trials."
)


def search_table(studies: Sequence[Study]) -> Table:
    searches = [study for study in studies if study.rule.search]
    searches.sort(key=lambda study: (study.suites, study.terms, study.tuning))
    # An arm is in its study once for each precision.
    arms = {
        (study.name, group.network, group.title): (study, group)
        for study in searches
        for group in study.groups
        if not group.is_published
    }
    rows = [row for study, group in arms.values() for row in _rows(study, group)]
    varied = {"lr", *(key for study in searches for key in study.rule.varied_keys)}
    keys = add_settings(KEYS, rows, varied, [row["settings"] for row in rows])
    by_label = any(study.by_label for study in searches)
    columns = (
        *if_any(rows, "key", text("Study" if by_label else "Suite", "key")),
        text("Model", "title"),
        text("Values", "values"),
        Column("Validation top-1", _show_score),
        Column("Outcome", _show_outcome, numeric=False),
    )
    notes = [NOTE, *(study.note for study in searches if by_label), *row_notes(rows)]
    return Table("search", "The search's trials", keys, rows, columns, notes)


def _show_score(row: Row) -> str:
    return "" if row["validation_top1"] is None else marked(f"{row['validation_top1']:.2f}", row["marks"])


def _show_outcome(row: Row) -> str:
    return "chosen" if row["chosen"] else "" if row["state"] == "finished" else row["state"]


def _rows(study: Study, group: Group) -> Iterator[dict[str, Any]]:
    assert group.found, "a search's groups are its record's arms"
    for setting, trial in zip(group.found.arm.settings, group.found.trials, strict=True):
        chosen, values = setting == group.found.choice.setting, group.values | setting.values
        at_edge = group.at_edge if chosen else ""
        yield {
            "suite": study.suites,
            "model": group.name,
            "validation_top1": trial.result.top1 if trial and trial.result else None,
            "chosen": chosen,
            "state": "pending" if not trial else "diverged" if trial.has_lost else state_of(trial),
            "at_edge": at_edge,
            "label": group.spec.model.label,
            "values": ", ".join(filter(None, [study.differing, values_text(values)])),
            "settings": study.rule.budget.model_dump(mode="json") | values,
            "key": study.letter if study.by_label else study.suites,
            "title": group.model_title,
            "marks": marks_on(group.title, {Symbol.EDGE: at_edge}),
        }
