"""Which of a study's runs are due. This is plain data, so a SLURM job can be handed it and go on."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dccbench.errors import InputError
from dccbench.records.folder import is_finished, read_run
from dccbench.records.jobs import Status
from dccbench.records.study import Arm, Choice, StudyRecord
from dccbench.spec.study import Point
from dccbench.training.task import Task

if TYPE_CHECKING:
    from dccbench.study.expand import PlannedArm

ALL_DIVERGED = "every trial diverged, so nothing was chosen. Search lower learning rates"
DEAD_END = Status("failed", "all_diverged", ALL_DIVERGED)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stages:
    """Train the `trials`, then the `finals`. Either may be asked for again, and holds finished runs too."""

    out: Path
    # By name and in training order: every trial, and the final runs of every setting.
    tasks: dict[str, Task]
    # With this launch's arms and seeds alone. There is one, unless the runs' starting weights are unlike.
    studies: tuple[StudyRecord, ...]

    def store(self) -> None:
        """Call this once, before the first run is trained or queued."""
        for study in self.studies:
            study.store(self.out)

    def check_weights_exist(self) -> None:
        """Only a SLURM job can wait for the run that makes its starting weights."""
        for task in self.tasks.values():
            if task.init_weights and not task.init_weights.is_file() and not is_finished(task.folder):
                raise InputError(
                    f"{task.init_weights} does not exist yet. Finish the run that makes it first."
                )

    @property
    def trials(self) -> list[Task]:
        return [task for task in self.tasks.values() if task.spec.is_trial]

    def choices(self) -> list[tuple[Arm, Choice]]:
        arms = [arm for study in self.studies for arm in study.arms]
        return [(arm, arm.choose(lambda name: read_run(self.tasks[name].folder))) for arm in arms]

    def due(self) -> list[Task]:
        return [*self.trials, *self.finals()]

    def log_choices(self) -> None:
        for arm, choice in self.choices() if self.trials else ():
            is_settled = choice.setting and not choice.edges
            log.log(logging.INFO if is_settled else logging.WARNING, "%s", choice_text(arm, choice))

    def dead_ends(self) -> list[str]:
        """Return the arms that have no choice, although every trial has ended."""
        return [arm_text(arm) for arm, each in self.choices() if not (each.setting or each.is_waiting)]

    def finals(self) -> list[Task]:
        """Those of each arm whose search has ended, as the folders stand now."""
        if not self.trials:
            return list(self.tasks.values())
        chosen = {name for _, each in self.choices() if each.setting for name in each.setting.runs.values()}
        return [task for name, task in self.tasks.items() if name in chosen]


def arm_text(arm: "Arm | PlannedArm") -> str:
    return f"{arm.model.name} at {values_text(arm.values)}" if arm.values else arm.model.name


def choice_text(arm: Arm, choice: Choice) -> str:
    if not choice.setting:
        why = "no choice until all its trials end" if choice.is_waiting else ALL_DIVERGED
        return f"{arm_text(arm)}: {why}."
    keys = " and ".join(choice.edges)
    edge = f" That is at the edge of the values for {keys}: widen the search for every model."
    return f"{arm_text(arm)}: chose {values_text(choice.setting.values)}.{edge if choice.edges else ''}"


def values_text(values: Point) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())
