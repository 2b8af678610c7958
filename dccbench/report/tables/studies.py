"""The tables of a study's scores on its held-out split, and of its search."""

from collections.abc import Iterator, Sequence

from dccbench.records.status import run_status
from dccbench.report.arms import network_values
from dccbench.report.data import ReportData
from dccbench.report.marks import Symbol, marks_on
from dccbench.report.rows import Row, grouped
from dccbench.report.studies import Study
from dccbench.report.tables.columns import OTHER_METRICS, columns, row_notes, with_settings
from dccbench.report.tables.table import TEXT, Column, Format, Table
from dccbench.report.words import key_text, listed, values_text
from dccbench.spec.study import Point

_COSTS = "params gmacs gmacs_without_fft"


def summary(data: ReportData) -> Table:
    """Return a row for each suite and arm in the folders, study by study."""
    has_custom = {study.name for study in data.studies.values() if study.has_custom_model}
    # An arm with no finished run is in its study once for each precision.
    once = grouped(
        (row for row in data.means_by_suite if not row["is_borrowed"]), "study", "place", "precision", "suite"
    )
    arms = sorted(
        (own[0] for own in once.values()),
        key=lambda arm: (arm["study"] not in has_custom, arm["suite"], arm["study"], arm["place"]),
    )
    rows = [_summary_row(data.studies[arm["key"]], arm) for arm in arms]
    stored = columns(
        f"suite model seeds top1 top1_std {OTHER_METRICS} {_COSTS} failed unfinished label data evaluated",
        "image_size steps batch_size lr precision budget model_id missing unlike study values at_edge",
        "match_gap regularisation macs_note published?",
    )
    varied = {key for study in data.studies.values() for key in study.rule.varied_keys}
    stored = with_settings(stored, rows, varied, [_settings(data.studies[arm["key"]], arm) for arm in arms])
    shown = columns(f"title values? top1 {OTHER_METRICS} seeds params gmacs match_gap? tag?")
    studies = data.study_notes(rows)
    apart = ["Only rows of one study are comparable."] * (len(studies) > 1)
    title = "Accuracy (%) at the last step, as the mean over seeds"
    return Table("summary", title, rows, stored, shown, [*studies, *apart, *row_notes(rows), *data.notes])


def _summary_row(study: Study, arm: Row) -> Row:
    spec = arm["spec"]
    return arm | {
        "model": arm["name"],
        "data": spec.data.name,
        "evaluated": arm["scores"][0]["stored"].result.evaluated if arm["scores"] else None,
        "steps": spec.steps,
        **spec.budget.model_dump(include={"image_size", "batch_size", "lr"}),
        "model_id": arm["network"][:6],
        "values": listed([study.differing, values_text(arm["settled_values"])]),
    }


def _settings(study: Study, arm: Row) -> Point:
    """Return its value of every key. A searched key has none until the search has chosen one."""
    budget = arm["spec"].budget.model_dump(mode="json") | {"steps": arm["spec"].steps}
    values: Point = network_values(arm["spec"].model) | budget | dict.fromkeys(study.searched)
    return values | dict(arm["settled_values"])


def ranking(data: ReportData, studies: Sequence[Study] = ()) -> Table:
    """Return their arms from best to worst, with the published ones. By default, the tuned or matched."""
    studies = studies or [study for study in data.studies.values() if study.rule.search or study.rule.match]
    rows = [_ranking_row(study, arm) for study in studies for arm in data.ranked(study)]
    stored = columns(
        f"suite rank model label top1 low high top1_std seeds failed lr values at_edge {_COSTS} match_gap",
        "published hardware precision study unlike regularisation macs_note",
    )
    shown = columns("tag" * (len(studies) > 1), "rank title values? top1 low seeds params gmacs match_gap?")
    note = (
        "Accuracy is in percent at the last step, as the mean ± standard deviation, with a 95% t interval "
        "over seeds. Ranks follow the means: the comparisons say which models can be told apart."
    )
    notes = [note, *data.study_notes(rows), *row_notes(rows)]
    return Table("ranking", "The ranking", rows, stored, shown, notes)


def _ranking_row(study: Study, arm: Row) -> Row:
    is_open = "lr" in study.searched and not arm["chosen_values"]
    return arm | {
        "lr": None if is_open else arm["spec"].budget.lr,
        "values": values_text(arm["settled_values"]),
    }


def search(data: ReportData) -> Table:
    """Return every trial. Nothing in its CSV may depend on the test split, as a study's name does."""
    studies = [study for study in data.studies.values() if study.searched]
    studies.sort(key=lambda study: (study.suites, study.terms, str(study.rule.search)))
    # An arm is in its study once for each precision.
    arms = grouped(
        (arm for study in studies for arm in data.arms_of(study) if not arm["is_borrowed"]), "study", "place"
    )
    rows = [row for arm, *_ in arms.values() for row in _trials(data.studies[arm["key"]], arm)]
    stored = columns("suite model lr validation_top1 chosen state at_edge label values published?")
    varied = {"lr", *(key for study in studies for key in study.rule.varied_keys)}
    stored = with_settings(stored, rows, varied, [row["settings"] for row in rows])
    shown = columns("tag? title values validation_top1", Column("state", TEXT, "Outcome", show=_outcome))
    note = (
        "Accuracy is in percent on validation images, at the last step. No trial reads the test split. "
        "A trial that diverged has lost, and a model's choice waits for all of its trials."
    )
    notes = [note, *data.study_notes(rows), *row_notes(rows)]
    return Table("search", "The search's trials", rows, stored, shown, notes)


def _trials(study: Study, arm: Row) -> Iterator[Row]:
    listing, budget = arm["listing"], study.rule.budget.model_dump(mode="json")
    for setting, trial in zip(listing.arm.settings, listing.trials, strict=True):
        is_chosen, values = setting == listing.choice.setting, arm["trained_point"] | setting.values
        edges = listing.choice.edges if is_chosen else ()
        marks = marks_on(arm["full_title"], {Symbol.EDGE: listed(map(key_text, edges))})
        yield {key: arm[key] for key in ("key", "tag", "suite", "model", "label", "title", "published")} | {
            "validation_top1": trial.result.top1 if trial and trial.result else None,
            "chosen": is_chosen,
            "state": "pending" if not trial else "diverged" if trial.has_lost else run_status(trial).state,
            "at_edge": listed(edges),
            "values": listed([study.differing, values_text(values)]),
            "settings": budget | values,
            "marks": [*marks, *(mark for mark in arm["arm_marks"] if mark.symbol == Symbol.PUBLISHED)],
        }


def _outcome(row: Row, _: Format) -> str:
    return "chosen" if row["chosen"] else "" if row["state"] == "finished" else row["state"]
