"""Whether one model is the best, and not merely the one with the highest mean."""

from collections.abc import Sequence

from dccbench.report.stats.comparisons import difference_of
from dccbench.report.stats.contrasts import Question
from dccbench.report.stats.further import FurtherSet
from dccbench.report.stats.groups import Group
from dccbench.report.stats.studies import Study
from dccbench.report.stats.verdicts import DEFAULT_MARGIN, judge


def is_best(study: Study, group: Group, rivals: Sequence[Group], further: FurtherSet | None = None) -> bool:
    """It must be better than each rival. Pairs that the study did not ask for join its adjustment."""
    if group.failed_seeds:
        return False
    margins = {question.identity: question.margin for question in study.questions}
    usual = min(margins.values(), default=DEFAULT_MARGIN)
    pairs = [Question("", "", ((group, 1), (rival, -1))) for rival in rivals]
    taken = {pair.identity for pair in pairs}
    every = [*pairs, *(question for question in study.questions if question.identity not in taken)]
    judgements = judge(
        [difference_of(study, question, further) for question in every],
        [margins.get(question.identity, usual) for question in every],
    )
    return all(judgement.verdict == "better" for judgement in judgements[: len(pairs)])
