"""A planned run with the paths that it needs. It is plain data, so a SLURM job can be handed one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dccbench.records.behaviour import Behaviour
from dccbench.records.formats import Code, Cost
from dccbench.spec.files import Spec
from dccbench.spec.options import Options
from dccbench.spec.run import RunSpec


class Task(Spec):
    spec: RunSpec
    cost: Cost
    folder: Path
    data: str
    init_weights: Path | None
    options: Options
    command: tuple[str, ...]
    code: Code
    job_id: str | None = None
    # Names its study, if that has several budgets. Widening the study does not change it.
    study: str | None = None
    own_regularisation: tuple[str, ...] = ()
    # Its device was absent, or its check crashed, so its own process checks and counts the model again.
    unchecked: bool = False
    # What its code computed when it was planned.
    behaviour: Behaviour | None = None


@dataclass(frozen=True)
class Outcome:
    """What one launch did with a run."""

    kind: Literal["finished", "skipped", "failed", "stopped", "busy"]
    detail: str = ""
    signal: int = 0

    def __str__(self) -> str:
        return f"failed: {self.detail}" if self.kind == "failed" else self.detail


SKIPPED = Outcome("skipped", "already finished")
BUSY = Outcome("busy", "another process is training it")


class RunFailedError(Exception):
    """A failure that every rank finds at the same step, such as a time limit with nothing saved."""


class DivergedError(RunFailedError):
    """The loss or the logits are no longer numbers."""
