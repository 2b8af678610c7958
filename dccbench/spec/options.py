"""How a run is executed. None of this is part of a run's name."""

from typing import Literal

from dccbench.spec.files import Spec

DeviceType = Literal["cpu", "cuda"]
DEFAULT_CHECKPOINT_MINUTES = 10.0
DEFAULT_JOBS = 1


class Options(Spec):
    """None leaves a choice to the machine that trains."""

    device: DeviceType
    workers: int | None = None
    threads: int | None = None
    micro_batch: int | None = None
    compile: bool | None = None
    cuda_graph: bool | None = None
    checkpoint_minutes: float = DEFAULT_CHECKPOINT_MINUTES
    # In epochs.
    eval_every: float = 1.0
    # This one included, on the same machine or in the same job.
    runs_at_once: int = 1
