"""The runs and study records of some folders, and which runs belong to which study."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dccbench.records.folder import StoredRun, read_runs
from dccbench.records.published import published_studies
from dccbench.records.scores import Scores, read_scores
from dccbench.records.study import StudyRecord, read_studies
from dccbench.report.stats.arms import FoundStudy, current, find_arm
from dccbench.report.stats.published import with_published
from dccbench.spec.suite import Suite

log = logging.getLogger(__name__)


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
        published = current(published_studies()) if self.records else []
        found = map(self._find, current(self.records))
        return [with_published(study, published, self.stored) for study in found if study.arms]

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
    def scores(self) -> dict[str, list[Scores]]:
        """By run, those on further test sets."""
        return {run.spec.name: list(_current_scores(run)) for run in self.runs if run.result}

    @cached_property
    def notes(self) -> list[str]:
        shown = {run.spec.name for study in self.studies for arm in study.arms for run in arm.runs}
        shown |= {run.spec.name for run in self.by_budget}
        earlier = [run.spec for run in self.runs if not run.spec.is_trial and run.spec.name not in shown]
        notes = list(dict.fromkeys(study.note for study in self.studies if study.note))
        if earlier:
            models = "; ".join(sorted({spec.model.label for spec in earlier}))
            count = f"{len(earlier)} run{'s' * (len(earlier) > 1)}"
            notes.append(f"Left out: {count} of {models}, at what a narrower search had chosen.")
        return notes

    @cached_property
    def _listing_suites(self) -> dict[str, set[str]]:
        """For each final run, the suites whose records chose it, superseded ones too."""
        suites = defaultdict(set)
        for record in self.records:
            for run in (run for arm in record.arms for run in find_arm(arm, self.stored).runs):
                suites[run.spec.name].add(record.suite)
        return dict(suites)

    def _is_picked(self, name: str) -> bool:
        return self.only is None or name in self.only

    def _find(self, record: StudyRecord) -> FoundStudy:
        earlier = [arm for each in self.records if each.is_superseded_by(record) for arm in each.arms]
        arms, is_plain = {}, record.as_bundled and not (record.rule.grid or record.rule.match)
        for arm in record.arms:
            if any(map(self._is_picked, arm.run_names)):
                found = find_arm(arm, self.stored, [each for each in earlier if each.key == arm.key])
                picked = tuple(run for run in found.runs if self._is_picked(run.spec.name))
                arms[arm.key] = replace(found, runs=picked, is_as_bundled=is_plain and not arm.is_own)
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


def _current_scores(run: StoredRun) -> Iterator[Scores]:
    for scores in read_scores(run.folder):
        if run.result and run.result.weights_sha256 in (None, scores.weights_sha256):
            yield scores
        else:
            log.warning("%s: its score on %s is of other weights, and is left out.", run.folder, scores.data)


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
