"""The answers that the runs give, question by question."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dccbench.report.stats.answers import answer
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
    return [Finding(question, answer(question, own), own) for question, own in by_question.items()]


def unanswered(findings: Sequence[Finding]) -> dict[str, str]:
    """Return each bundled suite's question that no study has, with the suites that answer it."""
    asked, suites = {finding.question for finding in findings}, defaultdict(set)
    for suite, contrasts in bundled_contrasts().items():
        for contrast in contrasts:
            suites[contrast.question].add(suite)
    return {text: " or ".join(sorted(names)) for text, names in suites.items() if text not in asked}
