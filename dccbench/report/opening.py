"""The report's first screen: what was compared and what was found, in plain sentences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dccbench.records.scaling import Scaling
from dccbench.report.scaling.answer import QUESTION, growth_answer
from dccbench.report.stats.findings import Finding
from dccbench.report.stats.groups import Group
from dccbench.report.stats.marks import mark_notes, marked
from dccbench.report.stats.studies import Study, span_text
from dccbench.report.stats.values import key_text, value_text
from dccbench.report.tables.table import Table

MOST_QUESTIONS = 3
# By the place in the paper that the audit's claims start with.
_AUDITED = {
    "Table 2": "Is the paper's CIFAR-100 comparison like for like?",
    "Eq. 5": "Does the gate read every token?",
}


@dataclass(frozen=True)
class Point:
    question: str
    answer: str
    # The id of the part of the page that has its evidence.
    anchor: str


@dataclass(frozen=True)
class Opening:
    # The study that it tells of. None until a run has finished.
    study: Study | None
    compared: str
    points: list[Point]
    notes: list[str]


def opening_of(
    studies: Sequence[Study], findings: Mapping[str, Sequence[Finding]], audit: Table, sweep: Scaling | None
) -> Opening:
    general = [*_of_the_paper(audit), *([Point(QUESTION, growth_answer(sweep), "scaling")] if sweep else [])]
    if not (study := _leading(studies, findings)):
        nothing = "No run has finished yet" if studies else "These folders hold no runs"
        return Opening(None, f"{nothing}, so no accuracy was measured.", general, [])
    shown = sorted(findings[study.key], key=_urgency)[:MOST_QUESTIONS]
    points = [
        Point(each.question, each.answer, anchor_of(study, findings[study.key], each)) for each in shown
    ]
    marks = [mark for group in study.groups for mark in group.marks]
    marks += [mark for finding in shown for each in finding.comparisons for mark in each.marks]
    return Opening(
        study, f"{setting_text(study)} {score_text(study)}", [*points, *general], mark_notes(marks)
    )


def anchor_of(study: Study, findings: Sequence[Finding], finding: Finding) -> str:
    number = [each.question for each in findings].index(finding.question) + 1
    return "-".join(["question", *study.tag.split(), str(number)])


def setting_text(study: Study) -> str:
    """The scale and the tuning that a study's findings rest on."""
    titles = list(dict.fromkeys(group.model_title for group in study.groups))
    params = [round(group.cost.params / 1e6, 2) for group in study.groups if group.cost]
    size = f" of {span_text(params)} million parameters" if params and all(params) else ""
    models = f"{len(titles)} models{size}" if titles[1:] else titles[0]
    setting = f"{models} on {study.data_title} at {study.sizes} for {study.length}"
    if not study.has_scores:
        return f"This study is planned for {setting}."
    seeds = span_text([len(group.finished) for group in study.groups if group.finished])
    trained = "fine-tuned" if study.is_fine_tuned else "trained"
    ended = {group.model_title for group in study.groups if group.finished or group.failed_seeds}
    share = f"{len(ended)} of its " * (len(ended) < len(titles))
    return f"This study {trained} {share}{setting}, with {seeds} seed{'s' * (seeds != '1')}{_tuning(study)}."


def score_text(study: Study) -> str:
    group = _featured(study)
    if group.top1 is None:
        return f"No {'final ' * bool(study.rule.search)}run has finished."
    scored = [other.top1 for other in study.groups if other.top1 is not None]
    score, failed = marked(f"{group.top1:.1f}%", group.marks), len(group.failed_seeds)
    left_out = f", leaving out {failed} failed seed{'s' * (failed > 1)}" if failed else ""
    values = (f"{key_text(key)} {value_text(value)}" for key, value in group.values.items())
    title = " at ".join(filter(None, [group.model_title, " and ".join(values)]))
    if len(scored) == 1:
        return f"{title} reaches a top-1 accuracy of {score}{left_out}."
    if group.is_own:
        rank = 1 + sum(other > group.top1 + 1e-9 for other in scored)
        return f"{title} ranks {rank} of {len(scored)}, with a top-1 accuracy of {score}{left_out}."
    return f"The highest mean top-1 accuracy is {score} ({title}){left_out}."


def _featured(study: Study) -> Group:
    """The user's best, or else the best."""
    return min(study.ranked, key=lambda group: (group.top1 is None, not group.is_own))


def _tuning(study: Study) -> str:
    rule = study.rule
    searched = list(rule.search.axes) if rule.search else []
    parts = [
        f" and the {' and '.join(map(key_text, searched))} tuned for each model" * bool(searched),
        f"{',' if searched else ' and'} one untuned learning rate" * ("lr" not in rule.varied_keys),
        f", over a grid of {' and '.join(map(key_text, rule.grid))}" * bool(rule.grid),
        f", and with {study.matching}" * bool(rule.match),
    ]
    return "".join(parts)


def _leading(studies: Sequence[Study], findings: Mapping[str, Sequence[Finding]]) -> Study | None:
    """One with a score of the user's own model, or else one that compares, in the report's order."""

    def rank(study: Study) -> tuple[bool, bool]:
        compares = any(each.difference.by_seed for own in findings[study.key] for each in own.comparisons)
        return not _featured(study).is_own, not compares

    return min((study for study in studies if study.has_scores), key=rank, default=None)


def _urgency(finding: Finding) -> tuple[bool, bool, bool]:
    """A user's own model, then what was measured, and of that whether a part helps and how models compare."""
    return (
        not any(group.is_own for each in finding.comparisons for group, _ in each.question.terms),
        not any(each.difference.by_seed for each in finding.comparisons),
        not (finding.question.endswith(" help?") or " compare" in finding.question),
    )


def _of_the_paper(audit: Table) -> Iterator[Point]:
    for start, question in _AUDITED.items():
        if found := [
            row["finding"] for row in audit.rows if row["finding"] and row["claim"].startswith(start)
        ]:
            yield Point(question, " ".join(["No.", *found]), "audit")
