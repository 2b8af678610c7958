"""Each stretch of a run's training: its command, code and hardware, and how it was executed."""

from typing import Any

from dccbench.records.formats import Launch, now
from dccbench.records.privacy import storable
from dccbench.records.provenance import library_versions
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.training.step import Stepper
from dccbench.training.task import Task


class Launches:
    def __init__(self, task: Task, ranks: Ranks, stepper: Stepper, workers: int) -> None:
        self._stepper = stepper
        self._earlier: tuple[Launch, ...] = ()
        self._first_step = 0
        self._fixed: dict[str, Any] = {
            "started": now(),
            "command": task.command,
            "data": storable(task.data),
            "code": task.code,
            "libraries": library_versions() | hardware.gpu_libraries(ranks.device),
            "hardware": hardware.describe_hardware(ranks),
            "workers": workers,
            "runs_at_once": task.options.runs_at_once,
        }

    def begin_at(self, step: int) -> None:
        self._first_step = step

    @property
    def all(self) -> tuple[Launch, ...]:
        """The stepper is asked afresh, since it may have fallen back to a smaller or plainer step."""
        stepper = self._stepper
        this_one = Launch(
            **self._fixed,
            first_step=self._first_step,
            micro_batch=stepper.micro_batch,
            compiled=stepper.is_compiled,
            cuda_graph=stepper.replays_graph,
            backends=stepper.mixer_backends(),
        )
        return (*self._earlier, this_one)

    def state_dict(self) -> dict[str, Any]:
        return {"all": [launch.model_dump(mode="json") for launch in self.all]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier = tuple(map(Launch.model_validate, state["all"]))
