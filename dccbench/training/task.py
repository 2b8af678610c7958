"""A planned run with the paths that it needs. It is plain data, so a SLURM job can be handed one."""

from dataclasses import dataclass
from pathlib import Path

from dccbench.records.behaviour import Behaviour
from dccbench.records.formats import Code, Cost
from dccbench.records.jobs import Cause, State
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

    state: State
    detail: str = ""
    signal: int = 0
    cause: Cause | None = None

    def __str__(self) -> str:
        return f"failed: {self.detail}" if self.state == "failed" else self.detail


SKIPPED = Outcome("finished", "already finished")
BUSY = Outcome("running", "another process is training it", cause="busy")


class RunFailedError(Exception):
    """A failure that every rank finds at the same step, such as a time limit with nothing saved."""


class DivergedError(RunFailedError):
    """The loss or the logits are no longer numbers."""
