"""A study's record, DIR/studies/<name>.json: its arms, the rule that made them equal, and their runs.

It lists every run that the study could need, so it does not change as they finish. A search's choice
follows from the trials' own records.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, Field, JsonValue, PlainSerializer

from dccbench.records import lock
from dccbench.records.atomic import write_atomically
from dccbench.records.folder import StoredRun
from dccbench.records.formats import Cost, Record, Stored
from dccbench.records.privacy import PortablePath, local, portable
from dccbench.spec.budget import Budget
from dccbench.spec.files import digest
from dccbench.spec.model import ModelSpec
from dccbench.spec.presets import STUDIES
from dccbench.spec.run import DataSpec
from dccbench.spec.study import Axes, Match, Point, Questions, Search
from dccbench.spec.suite_file import Entry

FindRun = Callable[[str], StoredRun | None]


class Rule(Record):
    """What every arm is given alike."""

    # Before the grid and the search change it.
    budget: Budget
    data: DataSpec
    # None from scratch. Otherwise what `RunSpec.init_id` gives.
    init: str | None = None
    grid: Axes = Field(default_factory=dict)
    search: Search | None = None
    match: Match | None = None
    # A hash of the network that the others are matched to.
    match_network: str | None = None

    def identity(self) -> dict[str, Any]:
        own = self.model_dump(mode="json", exclude={"budget", "data"}, exclude_defaults=True)
        return own | {"budget": self.budget.identity(), "data": self.data.fingerprint}

    def identity_however_wide(self) -> dict[str, Any]:
        search = self.search and [sorted(self.search.axes), self.search.validation]
        return self.identity() | {"grid": sorted(self.grid), "search": search}

    def is_widened_by(self, other: "Rule") -> bool:
        """Whether the other only adds values to this one's grid or search."""
        own, wider = self.axes, other.axes
        return (
            self.identity_however_wide() == other.identity_however_wide()
            and own != wider
            and all(value in wider[key] for key, values in own.items() for value in values)
        )

    @property
    def varied_keys(self) -> list[str]:
        return list(self.axes)

    @property
    def axes(self) -> Mapping[str, Sequence[JsonValue]]:
        return {**self.grid, **(self.search.axes if self.search else {})}


def _with_path(change: Callable[[str], str]) -> Callable[[Entry], Entry]:
    return lambda entry: entry.model_copy(update={"model": change(entry.model)})


PortableEntry = Annotated[
    Entry, AfterValidator(_with_path(local)), PlainSerializer(_with_path(portable), Entry, "json-unless-none")
]


class Origin(Record):
    """What the last launch was given beside the rule, so that the record alone can extend the study."""

    data: PortablePath
    init: PortablePath | None
    init_suite: str | None
    cpu_threads: int | None
    # Whether the suite named `mean` or `std`.
    sets_normalisation: bool
    # The models in the suite's file.
    listed: tuple[PortableEntry, ...]
    match_entry: PortableEntry | None


class Setting(Record):
    """One point of the search. A study with no search has one, with no values and no trial."""

    values: Point = Field(default_factory=dict)
    trial: str | None = None
    # By seed. Only the chosen setting's are trained.
    runs: dict[int, str]


@dataclass(frozen=True)
class Choice:
    # None until every trial has ended, and if all of them diverged.
    setting: Setting | None
    is_waiting: bool = False
    # The searched keys whose chosen value is their lowest or their highest. Nothing lies below 0.
    edges: tuple[str, ...] = ()


class Arm(Record):
    """One model at one point of the grid."""

    # As trained: with its entry's arguments, the grid's, and the width that `match` found.
    model: ModelSpec
    # None for an implied arm with no finished run.
    cost: Cost | None = None
    # The count that `match` aimed for, which is its model's at this point of the grid.
    match_count: int | None = None
    values: Point = Field(default_factory=dict)
    # Whether the model is the user's own, and not a bundled or timm model or a variant of one.
    is_custom: bool = Field(
        default=False, validation_alias=AliasChoices("is_custom", "is_own"), serialization_alias="is_own"
    )
    # What named the model. Version 1 has none.
    entry: PortableEntry | None = None
    settings: tuple[Setting, ...]

    @property
    def key(self) -> str:
        return digest([self.model.identity(), self.values])

    @property
    def run_names(self) -> list[str]:
        """Its trials, and the final runs of every setting."""
        return [name for each in self.settings for name in (each.trial, *each.runs.values()) if name]

    def choose(self, find_run: FindRun) -> Choice:
        """Take the best validation top-1 at the last step. The lower values win a tie."""
        scored = []
        for setting in self.settings:
            if setting.trial is None:
                return Choice(setting)
            trial = find_run(setting.trial)
            if trial and trial.result:
                scored.append((trial.result.top1, setting))
            elif not (trial and trial.has_lost):
                return Choice(None, is_waiting=True)
        if not scored:
            return Choice(None)
        _, best = max(scored, key=lambda each: each[0])
        first, last = self.settings[0].values, self.settings[-1].values
        edges = (key for key, value in best.values.items() if value and value in (first[key], last[key]))
        return Choice(best, edges=tuple(edges))

    def with_only(self, names: Collection[str]) -> Self:
        settings = tuple(
            each.model_copy(
                update={"runs": {seed: name for seed, name in each.runs.items() if name in names}}
            )
            for each in self.settings
        )
        return self.model_copy(update={"settings": settings})

    def with_seeds_of(self, other: "Arm") -> Self:
        settings = tuple(
            own.model_copy(update={"runs": dict(sorted((more.runs | own.runs).items()))})
            for own, more in zip(self.settings, other.settings, strict=True)
        )
        return self.model_copy(update={"settings": settings})


class StudyRecord(Stored):
    format_version: int = 2
    suite: str
    description: str = ""
    rule: Rule
    questions: Questions = Questions()
    # Whether this was a bundled suite with its own budget, whatever that file says later.
    as_bundled: bool = False
    # Version 1 has none.
    origin: Origin | None = None
    arms: tuple[Arm, ...]

    @property
    def name(self) -> str:
        """Launches of one suite under one rule are one study, whichever models and seeds they name."""
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', self.suite)[:80]}-{digest(self.rule.identity())[:10]}"

    def joined(self, later: Self) -> Self:
        """Keep both records' arms and seeds, with the later one's labels and questions."""
        arms = {arm.key: arm for arm in self.arms}
        for arm in later.arms:
            arms[arm.key] = arm.with_seeds_of(arms.get(arm.key, arm))
        return later.model_copy(update={"arms": tuple(arms.values())})

    def is_superseded_by(self, other: Self) -> bool:
        """Whether the other is this study on a wider grid, with all of these arms."""
        return (
            self.suite == other.suite
            and self.rule.is_widened_by(other.rule)
            and {arm.key for arm in self.arms} <= {arm.key for arm in other.arms}
        )

    def store(self, out: Path) -> None:
        """Add this launch to the study's record. Launches may run side by side."""
        path = record_path(out, self.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock.hold(path.parent / "lock", wait=True):
            whole = self.load(path).joined(self) if path.exists() else self
            write_atomically(path, whole.model_dump_json(indent=1) + "\n")


def record_path(out: Path, name: str) -> Path:
    return out / STUDIES / f"{name}.json"


def read_studies(folders: Iterable[Path]) -> list[StudyRecord]:
    """A study that is in several folders is joined, and the first folder has the last word."""
    studies: dict[str, StudyRecord] = {}
    for path in (path for folder in folders for path in sorted(folder.glob(f"{STUDIES}/[!.]*.json"))):
        study = StudyRecord.load(path)
        studies[study.name] = study.joined(studies.get(study.name, study))
    return list(studies.values())
