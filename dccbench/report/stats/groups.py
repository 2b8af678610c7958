"""Gather runs whose specs differ in their seed alone. Nothing else is ever averaged."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dccbench.records.folder import StoredRun
from dccbench.records.formats import Cost, Result
from dccbench.report.stats.arms import FoundArm, FoundStudy
from dccbench.report.stats.marks import Mark, Symbol, marks_on
from dccbench.report.stats.unlike import differences, hardware_text, training_conditions
from dccbench.report.stats.values import differing, key_text, values_text
from dccbench.spec.axes import budget_part
from dccbench.spec.files import digest
from dccbench.spec.model import load_model
from dccbench.spec.presets import bundled
from dccbench.spec.run import RunSpec
from dccbench.spec.study import Point

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Group:
    spec: RunSpec
    finished: tuple[StoredRun, ...]
    # Failed runs too.
    unfinished: tuple[StoredRun, ...]
    # Seeds that the models which it is compared with have, and this one has no run of.
    missing_seeds: tuple[int, ...]
    # None for runs that no study's record lists.
    found: FoundArm | None = None
    # What `named` adds to tell it from other networks: to its name, and to what people read.
    name_suffix: str = ""
    title_suffix: str = ""
    # As a paper would name it: by its label, and with no hash.
    by_label: bool = False

    @property
    def name(self) -> str:
        return self.spec.model.name + self.name_suffix

    @property
    def model_title(self) -> str:
        """Unless `by_label`, bundled models go by the names that commands take."""
        return self._plain_title + self.title_suffix

    @cached_property
    def _plain_title(self) -> str:
        model = self.spec.model
        is_named = not self.by_label and model.name in bundled("model") and not self.is_own
        return model.name if is_named else model.label

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.model_title, values_text(self.values)]))

    @cached_property
    def network(self) -> str:
        return digest(self.spec.model.identity())

    @property
    def budget_id(self) -> str | None:
        return self.spec.budget_id if self.finished or self.unfinished else None

    @property
    def values(self) -> Point:
        """Its point of the grid."""
        return self.found.arm.values if self.found else {}

    @property
    def chosen(self) -> Point:
        """What its search chose."""
        return self.found.choice.setting.values if self.found and self.found.choice.setting else {}

    @property
    def at_edge(self) -> str:
        return ", ".join(self.found.choice.edges) if self.found else ""

    @cached_property
    def is_bundled(self) -> bool:
        return is_bundled(self.spec)

    @property
    def was_bundled(self) -> bool:
        return bool(self.found and self.found.is_as_bundled)

    @cached_property
    def is_own(self) -> bool:
        if self.found:
            return self.found.arm.is_own
        return not self.is_bundled and self.spec.model.name != self.spec.model.architecture  # timm's

    @property
    def is_published(self) -> bool:
        return bool(self.found and self.found.is_published)

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(run.result for run in self.finished if run.result)

    @property
    def cost(self) -> Result | Cost | None:
        return self.results[0] if self.results else self.found.arm.cost if self.found else None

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
    def regularisation(self) -> str:
        """What the model brings beside the budget's."""
        return ", ".join(
            sorted({kind for result in self.results for kind in result.own_regularisation or ()})
        )

    @property
    def hardware(self) -> str:
        used = {hardware_text(launch.hardware) for result in self.results for launch in result.launches}
        return " and ".join(sorted(used))

    @property
    def marks(self) -> tuple[Mark, ...]:
        return self.marks_as(self.title)

    def marks_as(self, subject: str) -> tuple[Mark, ...]:
        """Those of its score."""
        details = {
            Symbol.UNLIKE: self.unlike
            and differences(training_conditions(self.finished), hashes=not self.by_label),
            Symbol.EDGE: ", ".join(map(key_text, self.at_edge.split(", ")))
            if self.by_label
            else self.at_edge,
            Symbol.FAILED: "failed" if self.failed_seeds else "",
            Symbol.REGULARISED: self.regularisation,
            Symbol.PUBLISHED: (self.hardware or "not recorded") if self.is_published else "",
        }
        return marks_on(subject, details) if self.finished else ()

    @property
    def count_marks(self) -> tuple[Mark, ...]:
        return marks_on(self.title, {Symbol.COUNT: self.cost.macs_note if self.cost else ""})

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


def is_bundled(spec: RunSpec) -> bool:
    """A user's model file may share a bundled model's name."""
    model = spec.model
    return model.name in bundled("model") and (
        model.identity() == load_model(model.name, spec.budget.image_size).identity()
    )


def group_runs(runs: Iterable[StoredRun], studies: Sequence[FoundStudy], *, by_suite: bool) -> list[Group]:
    """By budget and network. `studies` give the label and origin of the runs that they list."""
    arms = {run.spec.name: arm for study in studies for arm in study.arms for run in arm.runs}
    alike: dict[tuple[str, ...], list[StoredRun]] = defaultdict(list)
    seeds: dict[str, set[int]] = defaultdict(set)
    own_seeds: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for run in sorted(runs, key=lambda run: run.spec.seed):
        spec = run.spec
        key: tuple[str, ...] = (spec.budget_id, spec.model.name, digest(spec.model.identity()))
        alike[spec.suite if by_suite else "", *key].append(run)
        seeds[spec.budget_id].add(spec.seed)
        own_seeds[key].add(spec.seed)
    groups = []
    for key, own in sorted(alike.items()):
        found = next((arms[run.spec.name] for run in own if run.spec.name in arms), None)
        spec = own[0].spec.model_copy(update={"model": found.arm.model}) if found else own[0].spec
        groups += _split_by_precision(spec, own, seeds[key[1]] - own_seeds[key[1:]], found)
    return groups


def group_arms(study: FoundStudy) -> list[Group]:
    """An arm with no final run yet has a group too."""
    record, rule = study.record, study.record.rule
    seeds = {seed for found in study.arms for seed in found.arm.settings[0].runs}
    groups = []
    for found in study.arms:
        arm, runs = found.arm, sorted(found.runs, key=lambda run: run.spec.seed)
        if runs:
            spec = runs[0].spec.model_copy(update={"suite": record.suite, "model": arm.model})
        else:
            chosen = found.choice.setting.values if found.choice.setting else {}
            budget = rule.budget.at(budget_part(arm.values | chosen), record.name)
            spec = RunSpec(suite=record.suite, model=arm.model, seed=0, budget=budget, data=rule.data)
        groups += _split_by_precision(spec, runs, seeds - {run.spec.seed for run in runs}, found)
    return groups


def named(groups: Sequence[Group], *, by_label: bool) -> list[Group]:
    """Tell apart the networks that share a name or a label, by their arguments where those differ."""
    peers: dict[tuple[str, str], dict[str, Group]] = defaultdict(dict)
    groups = [replace(group, name_suffix="", title_suffix="", by_label=by_label) for group in groups]
    for group in groups:
        for text in (f"name {group.name}", f"title {group.model_title}"):
            peers[text, values_text(group.values)][group.network] = group
    return [
        replace(
            group,
            name_suffix=_name_suffix(group, peers[f"name {group.name}", values_text(group.values)].values()),
            title_suffix=_title_suffix(
                group, peers[f"title {group.model_title}", values_text(group.values)].values()
            ),
        )
        for group in groups
    ]


def network_values(group: Group) -> Point:
    model = group.spec.model
    return model.arguments | (model.mixer.arguments if model.mixer else {})


def _name_suffix(group: Group, namesakes: Iterable[Group]) -> str:
    is_alone = all(other.network == group.network for other in namesakes)
    return "" if is_alone or group.is_bundled else f" ({group.network[:6]})"


def _title_suffix(group: Group, alike: Iterable[Group]) -> str:
    if not (others := [other for other in alike if other.network != group.network]):
        return ""
    own, theirs = network_values(group), [network_values(other) for other in others]
    values = "" if own in theirs else values_text(differing(own, theirs))
    if all(other.name != group.name for other in others):
        is_plain = group.name == group.model_title or (group.by_label and group.is_bundled)
        return "" if is_plain else f" ({group.name})"
    version = 1 + sum(other.network < group.network for other in others)
    return f" ({values or (f'version {version}' if group.by_label else group.network[:6])})"


def _split_by_precision(
    spec: RunSpec, runs: list[StoredRun], missing: set[int], found: FoundArm | None
) -> list[Group]:
    """`precision = "auto"` can resolve differently from one machine to the next."""
    finished: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        if run.result and any(other.spec.seed == run.spec.seed for other in finished[run.result.precision]):
            log.warning("%s repeats a seed from other starting weights, and is left out.", run.folder)
        elif run.result:
            finished[run.result.precision].append(run)
    unfinished = tuple(run for run in runs if not run.result)
    return [
        Group(spec, tuple(finished[key]), unfinished, tuple(sorted(missing)), found)
        for key in sorted(finished) or [""]
    ]
