"""The answers that the runs give, question by question."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dccbench.report.stats.comparisons import Comparison, compare
from dccbench.report.stats.contrasts import bundled_contrasts
from dccbench.report.stats.studies import Study


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    comparisons: list[Comparison]


def findings_of(study: Study) -> list[Finding]:
    by_question = defaultdict(list)
    for comparison in compare(study):
        by_question[comparison.question.text].append(comparison)
    return [Finding(question, _answer(question, own), own) for question, own in by_question.items()]


def unanswered(findings: Sequence[Finding]) -> dict[str, str]:
    """Return each bundled suite's question that no study has, with the suites that answer it."""
    asked, suites = {finding.question for finding in findings}, defaultdict(set)
    for suite, contrasts in bundled_contrasts().items():
        for contrast in contrasts:
            suites[contrast.question].add(suite)
    return {text: " or ".join(sorted(names)) for text, names in suites.items() if text not in asked}


def _answer(question: str, comparisons: list[Comparison]) -> str:
    """A question of the form "Does … help?" or "Does … matter?" gets a yes or a no."""
    verdicts = {each.judgement.verdict for each in comparisons}
    if verdicts == {"not measured"}:
        return "Not measured: no seed has finished for every model."
    if "not measured" in verdicts:
        measured = [each for each in comparisons if each.judgement.verdict != "not measured"]
        return f"{_answer(question, measured)} Some comparisons are not measured yet.".lstrip()
    if verdicts == {"too few seeds"}:
        return "Too few seeds to tell."
    if verdicts == {"equal"}:
        return f"Any difference is within ± {max(each.question.margin for each in comparisons):g} points."
    if not verdicts & {"better", "worse"}:
        return "No difference can be told from the spread over seeds."
    if question.startswith("Does ") and question.endswith(" matter?"):
        return "Yes, for at least one value."
    if not (question.startswith("Does ") and question.endswith(" help?")):
        return ""
    if {"better", "worse"} <= verdicts:
        return "It helps in some comparisons, and hurts in others."
    if "better" in verdicts:
        return "Yes." if len(verdicts) == 1 else "In some comparisons, but not in all."
    return (
        "No, it hurts."
        if len(verdicts) == 1
        else "No comparison shows a gain, and at least one shows a loss."
    )
