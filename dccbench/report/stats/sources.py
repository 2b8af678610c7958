"""The runs and study records of some folders, and which runs belong to which study."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dccbench.records.folder import StoredRun, read_runs
from dccbench.records.published import published_runs, published_studies
from dccbench.records.study import Arm, Choice, Rule, StudyRecord, read_studies
from dccbench.report.stats.values import value_text, values_text
from dccbench.spec.study import Point
from dccbench.spec.suite import Suite

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundArm:
    """An arm, as far as its runs have come."""

    arm: Arm
    choice: Choice
    # For each setting, its trial if that has a folder.
    trials: tuple[StoredRun | None, ...]
    # The final runs at the chosen setting.
    runs: tuple[StoredRun, ...]
    is_published: bool = False


@dataclass(frozen=True)
class FoundStudy:
    record: StudyRecord
    arms: tuple[FoundArm, ...]
    # Why it cannot be set beside the published study of its suite.
    note: str | None = None

    @property
    def has_one_budget(self) -> bool:
        """Then any run under that budget is as good as its own, and the report joins them."""
        rule = self.record.rule
        return not (rule.grid or rule.search or rule.match)


@dataclass(frozen=True)
class Sources:
    # By name, trials too. No published run is among them.
    stored: Mapping[str, StoredRun]
    records: Sequence[StudyRecord]
    # The runs of one launch, by name.
    only: Collection[str] | None = None

    def launched(self, only: Collection[str], suite: Suite | None) -> "Sources":
        def is_its_own(record: StudyRecord) -> bool:
            rule = record.rule
            return not suite or (
                (record.suite, rule.budget, rule.grid, rule.search)
                == (suite.name, suite.budget, suite.grid, suite.search)
            )

        return Sources(self.stored, list(filter(is_its_own, self.records)), set(only))

    @cached_property
    def runs(self) -> list[StoredRun]:
        """Trials come last."""
        picked = (run for name, run in self.stored.items() if self._is_picked(name))
        return sorted(picked, key=lambda run: run.spec.is_trial)

    @cached_property
    def studies(self) -> list[FoundStudy]:
        """Without those that a wider grid has superseded."""
        published = _current(published_studies()) if self.records else []
        found = (self._find(record, published) for record in _current(self.records))
        return [study for study in found if study]

    @cached_property
    def by_budget(self) -> list[StoredRun]:
        """The runs that are compared by their budget, once for each suite that asked for them."""
        plain: dict[str, set[str]] = defaultdict(set)
        for study in (study for study in self.studies if study.has_one_budget):
            for run in (run for arm in study.arms if not arm.is_published for run in arm.runs):
                plain[run.spec.name].add(study.record.suite)
        listed, finals = self._listing_suites, [run for run in self.runs if not run.spec.is_trial]
        unlisted = {(run.spec.suite, run.spec.budget_id) for run in finals if run.spec.name not in listed}

        def suites(run: StoredRun) -> set[str]:
            """A suite with no record, or an older release, may have trained a run that a study now shares."""
            name, suite = run.spec.name, run.spec.suite
            is_older = suite not in listed.get(name, ()) or (suite, run.spec.budget_id) in unlisted
            return plain[name] | (
                {suite} if name not in listed or (is_older and self.only is None) else set()
            )

        return [
            replace(run, spec=run.spec.model_copy(update={"suite": suite}))
            for run in finals
            for suite in sorted(suites(run))
        ]

    @cached_property
    def untuned(self) -> list[StoredRun]:
        """The runs whose budget no search chose."""
        fixed = (arm for study in self.studies if not study.record.rule.search for arm in study.arms)
        return distinct(
            [*self.by_budget, *(run for arm in fixed if not arm.is_published for run in arm.runs)]
        )

    @cached_property
    def notes(self) -> list[str]:
        shown = {run.spec.name for study in self.studies for arm in study.arms for run in arm.runs}
        shown |= {run.spec.name for run in self.by_budget}
        earlier = [run.spec for run in self.runs if not run.spec.is_trial and run.spec.name not in shown]
        notes = list(dict.fromkeys(study.note for study in self.studies if study.note))
        if earlier:
            models = ", ".join(sorted({spec.model.name for spec in earlier}))
            count = f"{len(earlier)} run{'s' * (len(earlier) > 1)}"
            notes.append(f"Left out: {count} of {models}, at what a narrower search had chosen.")
        return notes

    @cached_property
    def _listing_suites(self) -> dict[str, set[str]]:
        """For each final run, the suites whose records chose it, superseded ones too."""
        suites = defaultdict(set)
        for record in self.records:
            for run in (run for arm in record.arms for run in _find_arm(arm, self.stored).runs):
                suites[run.spec.name].add(record.suite)
        return dict(suites)

    def _is_picked(self, name: str) -> bool:
        return self.only is None or name in self.only

    def _find(self, record: StudyRecord, published: Sequence[StudyRecord]) -> FoundStudy | None:
        earlier = [arm for each in self.records if each.is_superseded_by(record) for arm in each.arms]
        arms = {}
        for arm in record.arms:
            if any(map(self._is_picked, arm.run_names)):
                found = _find_arm(arm, self.stored, [each for each in earlier if each.key == arm.key])
                picked = tuple(run for run in found.runs if self._is_picked(run.spec.name))
                arms[arm.key] = replace(found, runs=picked)
        if not arms:
            return None
        namesakes = [each for each in published if each.suite == record.suite]
        twin = next((each for each in namesakes if each.name == record.name), None)
        if not twin:
            return FoundStudy(record, tuple(arms.values()), _not_comparable(record, namesakes))
        begun = {arm.key for arm in record.arms if any(name in self.stored for name in arm.run_names)}
        for arm in twin.arms:
            if arm.key not in begun and (found := _find_arm(arm, published_runs(arm))).runs:
                arms[arm.key] = replace(
                    found, arm=arm.model_copy(update={"is_own": False}), is_published=True
                )
        return FoundStudy(record, tuple(arms.values()))


def read_sources(folders: Sequence[Path]) -> Sources:
    """A run that is in several folders counts once, from the first one where it finished."""
    runs: dict[str, StoredRun] = {}
    for run in (run for folder in folders for run in read_runs(folder)):
        kept = runs.setdefault(run.spec.name, run)
        if run.result and not kept.result:
            runs[run.spec.name] = run
        elif run.result and kept.result and run.result.top1 != kept.result.top1:
            log.warning("%s repeats %s with another score, and is left out.", run.folder, kept.folder)
    sources = Sources(runs, read_studies(folders))
    published = (
        run for study in sources.studies for arm in study.arms if arm.is_published for run in arm.runs
    )
    _check_equal_batches([*runs.values(), *published])
    return sources


def distinct(runs: Iterable[StoredRun]) -> list[StoredRun]:
    return list({run.spec.name: run for run in runs}.values())


def _current(records: Sequence[StudyRecord]) -> list[StudyRecord]:
    return [record for record in records if not any(map(record.is_superseded_by, records))]


def _find_arm(arm: Arm, stored: Mapping[str, StoredRun], earlier: Sequence[Arm] = ()) -> FoundArm:
    """`earlier` is this arm on narrower grids, where it may have had more seeds."""
    choice = arm.choose(stored.get)
    names = {
        name
        for each in (arm, *earlier)
        for setting in each.settings
        if choice.setting and setting.values == choice.setting.values
        for name in setting.runs.values()
    }
    trials = tuple(stored.get(setting.trial or "") for setting in arm.settings)
    return FoundArm(arm, choice, trials, tuple(stored[name] for name in sorted(names) if name in stored))


def _not_comparable(record: StudyRecord, namesakes: Sequence[StudyRecord]) -> str | None:
    if not namesakes:
        return None
    nearest = min((list(_rule_differences(record.rule, each.rule)) for each in namesakes), key=len)
    return f"This {record.suite} is not comparable with the published one: {'; '.join(nearest)}."


def _rule_differences(own: Rule, published: Rule) -> Iterator[str]:
    here, there = _rule_values(own), _rule_values(published)
    for key in here | there:
        if here.get(key) != there.get(key):
            first, second = ("not set" if v.get(key) is None else value_text(v[key]) for v in (here, there))
            yield f"{key} is {first} here and {second} there"


def _rule_values(rule: Rule) -> Point:
    search = rule.search.axes if rule.search else {}
    return {
        **rule.budget.model_dump(mode="json"),
        "the data's fingerprint": rule.data.fingerprint[:12],
        "the starting weights' hash": rule.init,
        **{f"the grid's {key}": list(values) for key, values in rule.grid.items()},
        **{f"the search's {key}": list(values) for key, values in search.items()},
        "the validation share": rule.search.validation if rule.search else None,
        "match": values_text(rule.match.model_dump(exclude_none=True)) if rule.match else None,
        "the matched network's hash": rule.match_network,
    }


def _check_equal_batches(runs: Iterable[StoredRun]) -> None:
    first: dict[tuple[str, int], StoredRun] = {}
    for run in runs:
        if run.result:
            other = first.setdefault((run.spec.budget_id, run.spec.seed), run)
            if other.result and other.result.batch_fingerprint != run.result.batch_fingerprint:
                log.warning(
                    "%s and %s share a budget and seed but trained on different batches. "
                    "Compare the code and library versions in their records.",
                    other.folder,
                    run.folder,
                )
