"""Decide which runs may fill the paper's tables."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import chain

from dccbench.report.stats.groups import Group, group_runs, named
from dccbench.report.stats.sources import Sources
from dccbench.spec.budget import Budget
from dccbench.spec.paper import Paper
from dccbench.spec.run import PretrainedSpec, RunSpec
from dccbench.spec.suite import PRETRAINED, load_suite

NANO_SUITE, TRANSFER_SUITE = "ablation-nano", "cifar100-transfer"
# Suites whose runs follow another's protocol.
SHARED_BUDGETS = {"ablation": "cifar100"}

log = logging.getLogger(__name__)


class ProtocolRuns:
    """The untuned runs that had a bundled suite's standard data and full budget."""

    def __init__(self, paper: Paper, sources: Sources) -> None:
        self.paper = paper
        self._protocols = paper.protocols | {NANO_SUITE: paper.protocols["cifar100"]}
        self._suites = {name: load_suite(name) for name in self._protocols}
        fixed = [study for study in sources.studies if not study.record.rule.search]
        groups = [
            replace(group, by_label=True)
            for group in group_runs(sources.untuned, fixed, by_suite=False)
            if group.is_bundled or group.was_bundled or group.is_own
        ]
        # A record says which runs had a bundled suite's budget when they were planned.
        recorded = {
            (SHARED_BUDGETS.get(study.record.suite, study.record.suite), run.spec.budget_id)
            for study in fixed
            if study.record.as_bundled and study.has_one_budget
            for arm in study.arms
            for run in arm.runs
        }
        self._groups = {}
        for suite in self._protocols:
            today = [group for group in groups if self._follows(group.spec, suite, ())]
            own = today or [group for group in groups if self._follows(group.spec, suite, recorded)]
            self._groups[suite] = _under_one_budget(suite, own)
        self.budgets = {
            name: own[0].spec.budget if own else self._suites[name].budget
            for name, own in self._groups.items()
        }

    def group(self, suite: str, model: str) -> Group | None:
        """That of a bundled model, as its file is now or else as it was when the suite ran."""
        namesakes = [group for group in self._groups[suite] if group.name == model]
        earlier = (group for group in namesakes if group.was_bundled)
        return next(chain((group for group in namesakes if group.is_bundled), earlier), None)

    def own_groups(self, suite: str) -> list[Group]:
        own = [group for group in self._groups[suite] if group.is_own and not group.is_bundled]
        return named(own, by_label=True)

    def outdated_notes(self, rows: Iterable[tuple[str, str]]) -> list[str]:
        """Given each row's suite and model."""
        names = [
            model
            for suite, model in dict.fromkeys(rows)
            if (group := self.group(suite, model))
            and not (group.is_bundled and self._follows(group.spec, suite, ()))
        ]
        return [f"The bundled files have changed since these ran: {', '.join(names)}."] if names else []

    def label(self, suite: str) -> str:
        """The transfer suite's budget is this project's own and is short, so it is spelled out."""
        label, budget = self._protocols[suite].label, self.budgets[suite]
        if suite != TRANSFER_SUITE:
            return label
        epochs = f"{budget.epochs:g} epoch{'s' * (budget.epochs != 1)}"
        return f"{label} for {epochs}, batch {budget.batch_size}, lr {budget.lr:g}"

    def _follows(self, spec: RunSpec, suite: str, recorded: Collection[tuple[str, str]]) -> bool:
        protocol = self._protocols[suite]
        if protocol.pretraining:
            # A checkpoint file does not say how it was trained, so it cannot qualify.
            right_start = isinstance(spec.init, RunSpec) and self._follows(
                spec.init, protocol.pretraining, recorded
            )
        elif self._suites[suite].init == PRETRAINED:
            right_start = isinstance(spec.init, PretrainedSpec)
        else:
            right_start = spec.init is None
        return (
            right_start
            and protocol.data.matches(spec.data)
            and (
                (suite, spec.budget_id) in recorded
                or _apart_from_precision(spec.budget) == _apart_from_precision(self._suites[suite].budget)
            )
        )


def _apart_from_precision(budget: Budget) -> Budget:
    return budget.model_copy(update={"precision": "auto"})


def _under_one_budget(suite: str, groups: list[Group]) -> list[Group]:
    """Full runs can still differ in precision or in their copy of the data. Keep the kind with most runs."""
    finished: Counter[tuple[str, str | None]] = Counter()
    for group in groups:
        finished[group.spec.budget_id, group.precision] += len(group.results)
    if not finished:
        return []
    (budget_id, precision), kept = finished.most_common(1)[0]
    if left_out := finished.total() - kept:
        log.warning(
            "The paper's tables use the %s runs with budget %s in %s. "
            "%d more differ in precision or data, and appear in the summary alone.",
            suite,
            budget_id[:6],
            precision,
            left_out,
        )
    return [
        group
        for group in groups
        if group.spec.budget_id == budget_id and group.precision in (precision, None)
    ]
