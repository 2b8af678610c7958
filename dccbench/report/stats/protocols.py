"""Decide which runs may fill the paper's tables."""

import logging
from collections import Counter

from dccbench.report.stats.groups import Group, group_runs, named
from dccbench.report.stats.sources import Sources
from dccbench.spec.budget import Budget
from dccbench.spec.paper import Paper
from dccbench.spec.run import PretrainedSpec, RunSpec
from dccbench.spec.suite import PRETRAINED, load_suite

NANO_SUITE, TRANSFER_SUITE = "ablation-nano", "cifar100-transfer"

log = logging.getLogger(__name__)


class ProtocolRuns:
    """The untuned runs that had a bundled suite's standard data and full budget."""

    def __init__(self, paper: Paper, sources: Sources) -> None:
        self.paper = paper
        self._protocols = paper.protocols | {NANO_SUITE: paper.protocols["cifar100"]}
        self._suites = {name: load_suite(name) for name in self._protocols}
        self.budgets = {name: suite.budget for name, suite in self._suites.items()}
        fixed = [study for study in sources.studies if not study.record.rule.search]
        groups = [g for g in group_runs(sources.untuned, fixed, by_suite=False) if g.is_bundled or g.is_own]
        self._groups = {
            suite: _under_one_budget(suite, [g for g in groups if self._follows(g.spec, suite)])
            for suite in self._protocols
        }

    def group(self, suite: str, model: str) -> Group | None:
        """Those of a bundled model, unchanged."""
        return next((g for g in self._groups[suite] if g.is_bundled and g.name == model), None)

    def own_groups(self, suite: str) -> list[Group]:
        return named([group for group in self._groups[suite] if group.is_own and not group.is_bundled])

    def label(self, suite: str) -> str:
        """The transfer suite's budget is this project's own and is short, so it is spelled out."""
        label, budget = self._protocols[suite].label, self.budgets[suite]
        if suite != TRANSFER_SUITE:
            return label
        epochs = f"{budget.epochs:g} epoch{'s' * (budget.epochs != 1)}"
        return f"{label} for {epochs}, batch {budget.batch_size}, lr {budget.lr:g}"

    def _follows(self, spec: RunSpec, suite: str) -> bool:
        protocol = self._protocols[suite]
        if protocol.pretraining:
            # A checkpoint file does not say how it was trained, so it cannot qualify.
            right_start = isinstance(spec.init, RunSpec) and self._follows(spec.init, protocol.pretraining)
        elif self._suites[suite].init == PRETRAINED:
            right_start = isinstance(spec.init, PretrainedSpec)
        else:
            right_start = spec.init is None
        return (
            right_start
            and protocol.data.matches(spec.data)
            and _apart_from_precision(spec.budget) == _apart_from_precision(self.budgets[suite])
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
