"""Which of a study's runs are due. This is plain data, so a SLURM job can be handed it and go on."""

import logging
from dataclasses import dataclass
from pathlib import Path

from dccbench.records.folder import read_run
from dccbench.records.study import Arm, Choice, StudyRecord
from dccbench.study.choices import ALL_DIVERGED, arm_text, choice_text
from dccbench.training.task import Task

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

    def dead_ends(self) -> dict[str, str]:
        """Say, by arm, why there is no choice although every trial has ended."""
        return {
            arm_text(arm): ALL_DIVERGED
            for arm, each in self.choices()
            if not (each.setting or each.is_waiting)
        }

    def finals(self) -> list[Task]:
        """Those of each arm whose search has ended, as the folders stand now."""
        if not self.trials:
            return list(self.tasks.values())
        chosen = {name for _, each in self.choices() if each.setting for name in each.setting.runs.values()}
        return [task for name, task in self.tasks.items() if name in chosen]
