"""The answers that the runs give, question by question."""

from collections.abc import Sequence
from dataclasses import dataclass

from dccbench.report.stats.comparisons import Comparison, compare
from dccbench.report.stats.contrasts import Question
from dccbench.report.stats.studies import Study

# The questions that the report lists even when no run answers them, and the suites that would.
_ANSWERED_BY = {
    Question.GATE: "ablation or ablation-nano",
    Question.RESIDUAL: "ablation or ablation-nano",
    Question.REDUCTION: "cifar100 or ablation-nano",
    Question.BASELINES: "cifar100 or ablation-nano",
}


@dataclass(frozen=True)
class Finding:
    question: Question
    answer: str
    comparisons: list[Comparison]


def findings_of(study: Study) -> list[Finding]:
    every = compare(study)
    by_question = {question: [c for c in every if c.contrast.question == question] for question in Question}
    return [Finding(question, _answer(question, own), own) for question, own in by_question.items() if own]


def unanswered(findings: Sequence[Finding]) -> dict[Question, str]:
    """Return each question that no study has, with the suites that answer it."""
    asked = {finding.question for finding in findings}
    return {question: suites for question, suites in _ANSWERED_BY.items() if question not in asked}


def _answer(question: Question, comparisons: list[Comparison]) -> str:
    verdicts = {each.difference.verdict for each in comparisons}
    if verdicts == {"not measured"}:
        return "Not measured: no seed has finished for every model."
    if "not measured" in verdicts:
        measured = [each for each in comparisons if each.difference.verdict != "not measured"]
        return f"{_answer(question, measured)} Some comparisons are not measured yet.".lstrip()
    if all(each.difference.margin is None for each in comparisons):
        return "One seed cannot tell. It takes two or more."
    if question == Question.REDUCTION and verdicts & {"better", "worse"}:
        return "Yes, for at least one value."
    if not verdicts & {"better", "worse"}:
        return "No difference can be told from the spread over seeds."
    if question not in (Question.GATE, Question.RESIDUAL):
        return ""
    if {"better", "worse"} <= verdicts:
        return "It depends on the rest of the block."
    if "better" in verdicts:
        return "Yes." if len(verdicts) == 1 else "In some comparisons, but not in all."
    return (
        "No, it hurts."
        if len(verdicts) == 1
        else "No comparison shows a gain, and at least one shows a loss."
    )
