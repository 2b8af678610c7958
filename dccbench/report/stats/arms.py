"""A study's record, with the runs that it lists as far as they have come."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dccbench.records.folder import StoredRun
from dccbench.records.study import Arm, Choice, StudyRecord


@dataclass(frozen=True)
class FoundArm:
    arm: Arm
    choice: Choice
    # For each setting, its trial if that has a folder.
    trials: tuple[StoredRun | None, ...]
    # The final runs at the chosen setting.
    runs: tuple[StoredRun, ...]
    is_published: bool = False
    # Whether it was a bundled model, unchanged, in a bundled suite.
    is_as_bundled: bool = False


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


def current(records: Sequence[StudyRecord]) -> list[StudyRecord]:
    return [record for record in records if not any(map(record.is_superseded_by, records))]


def find_arm(arm: Arm, stored: Mapping[str, StoredRun], earlier: Sequence[Arm] = ()) -> FoundArm:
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
