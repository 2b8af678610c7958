"""Set a study among the published arms that it did not run, or say why it cannot be."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from dccbench.records.published import published_runs
from dccbench.records.study import Arm, Rule, StudyRecord
from dccbench.report.stats.arms import FoundArm, FoundStudy, find_arm
from dccbench.report.stats.values import key_text, value_text, values_text
from dccbench.spec.study import Point

_HASHES = _DATA, _START, _MATCHED = "the data set", "the starting checkpoint", "the matched network"


def with_published(
    study: FoundStudy, published: Sequence[StudyRecord], stored: Collection[str]
) -> FoundStudy:
    """`stored` names the user's runs. An arm that has one of them is the user's, finished or not."""
    record = study.record
    if not (namesakes := [each for each in published if each.suite == record.suite]):
        return study
    if not (twin := next((each for each in namesakes if each.name == record.name), None)):
        fewest = min((list(_rule_differences(record.rule, each.rule)) for each in namesakes), key=len)
        return _not_comparable(study, "; ".join(fewest))
    begun = {arm.key for arm in record.arms if any(name in stored for name in arm.run_names)}
    others = [found for arm in twin.arms if arm.key not in begun and (found := _published(arm)).runs]
    here, there = _precisions(study.arms), _precisions(others)
    if here and there and not here & there:
        return _not_comparable(study, f"it ran in {min(here)} here and in {min(there)} there")
    return replace(study, arms=tuple({each.arm.key: each for each in (*study.arms, *others)}.values()))


def _published(arm: Arm) -> FoundArm:
    found = find_arm(arm.model_copy(update={"is_own": False}), published_runs(arm))
    return replace(found, is_published=True)


def _precisions(arms: Iterable[FoundArm]) -> set[str]:
    return {run.result.precision for arm in arms for run in arm.runs if run.result}


def _not_comparable(study: FoundStudy, cause: str) -> FoundStudy:
    return replace(
        study, note=f"This {study.record.suite} is not comparable with the published one: {cause}."
    )


def _rule_differences(own: Rule, published: Rule) -> Iterator[str]:
    here, there = _rule_values(own), _rule_values(published)
    for key in here | there:
        if here.get(key) != there.get(key) and key in _HASHES:
            yield f"{key} differs"
        elif here.get(key) != there.get(key):
            first, second = ("not set" if v.get(key) is None else value_text(v[key]) for v in (here, there))
            yield f"{key} is {first} here and {second} there"


def _rule_values(rule: Rule) -> Point:
    search = rule.search.axes if rule.search else {}
    return {
        **{key_text(key): value for key, value in rule.budget.model_dump(mode="json").items()},
        _DATA: rule.data.fingerprint,
        _START: rule.init,
        **{f"the grid's {key_text(key)}": list(values) for key, values in rule.grid.items()},
        **{f"the search's {key_text(key)}": list(values) for key, values in search.items()},
        "the validation share": rule.search.validation if rule.search else None,
        "match": values_text(rule.match.model_dump(exclude_none=True)) if rule.match else None,
        _MATCHED: rule.match_network,
    }
