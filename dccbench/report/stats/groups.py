"""Gather runs whose specs differ in their seed alone. Nothing else is ever averaged."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dccbench.records.folder import StoredRun, read_runs
from dccbench.records.formats import Result
from dccbench.report.stats.unlike import differences, training_conditions
from dccbench.spec.files import digest
from dccbench.spec.run import RunSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    spec: RunSpec
    finished: tuple[StoredRun, ...]
    # Failed runs too.
    unfinished: tuple[StoredRun, ...]
    # Seeds that other models have under this budget, and this one has no run of.
    missing_seeds: tuple[int, ...]

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(run.result for run in self.finished if run.result)

    @property
    def failed_seeds(self) -> set[int]:
        return {run.spec.seed for run in self.unfinished if run.failure}

    @property
    def unfinished_seeds(self) -> set[int]:
        return {run.spec.seed for run in self.unfinished if not run.failure}

    @cached_property
    def unlike(self) -> str:
        return differences(training_conditions(self.finished))

    @property
    def precision(self) -> str | None:
        return self.results[0].precision if self.results else None

    @property
    def top1(self) -> float | None:
        return statistics.fmean(result.top1 for result in self.results) if self.results else None

    @property
    def top5(self) -> float | None:
        return statistics.fmean(result.top5 for result in self.results) if self.results else None

    @property
    def top1_std(self) -> float | None:
        """The sample standard deviation over seeds. One seed has none."""
        return statistics.stdev(result.top1 for result in self.results) if len(self.results) > 1 else None


def merge_folders(folders: Sequence[Path]) -> list[StoredRun]:
    """A run that is in several folders counts once, from the first one where it finished."""
    runs: dict[str, StoredRun] = {}
    for run in (run for folder in folders for run in read_runs(folder)):
        kept = runs.setdefault(run.spec.name, run)
        if run.result and not kept.result:
            runs[run.spec.name] = run
        elif run.result and kept.result and run.result.top1 != kept.result.top1:
            log.warning("%s repeats %s with another score, and is left out.", run.folder, kept.folder)
    _check_equal_batches(runs.values())
    return list(runs.values())


def group_runs(runs: Iterable[StoredRun], *, by_suite: bool) -> list[Group]:
    alike: dict[tuple[str, ...], list[StoredRun]] = defaultdict(list)
    seeds: dict[str, set[int]] = defaultdict(set)
    own_seeds: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for run in sorted(runs, key=lambda run: run.spec.seed):
        spec = run.spec
        key = (spec.budget_id, spec.model.name, digest(spec.model.identity()))
        alike[spec.suite if by_suite else "", *key].append(run)
        seeds[spec.budget_id].add(spec.seed)
        own_seeds[key].add(spec.seed)
    return [
        group
        for key in sorted(alike)
        for group in _split_by_precision(alike[key], tuple(sorted(seeds[key[1]] - own_seeds[key[1:]])))
    ]


def _split_by_precision(runs: list[StoredRun], missing: tuple[int, ...]) -> list[Group]:
    """`precision = "auto"` can resolve differently from one machine to the next."""
    finished: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        if run.result and any(other.spec.seed == run.spec.seed for other in finished[run.result.precision]):
            log.warning("%s repeats a seed from other starting weights, and is left out.", run.folder)
        elif run.result:
            finished[run.result.precision].append(run)
    unfinished = tuple(run for run in runs if not run.result)
    return [
        Group(runs[0].spec, tuple(finished[key]), unfinished, missing) for key in sorted(finished) or [""]
    ]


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
