"""How a run is executed. None of this is part of a run's name."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, field_validator

from dccbench.spec.files import Spec

DeviceType = Literal["cpu", "cuda"]
DEFAULT_CHECKPOINT_MINUTES = 10.0
DEFAULT_JOBS = 1


@dataclass(frozen=True)
class Flag:
    """Marks a field as a flag of the command line, and a keyword of the Python API."""

    metavar: str | None
    help: str
    # Whether it is given once for each item.
    repeats: bool = False
    # Where that is not the field's name with dashes.
    spelling: str | None = None


class Execution(Spec):
    """None leaves a choice to the machine that trains."""

    workers: Annotated[
        int | None, Field(ge=0, le=256), Flag("N", "Loader processes. They never change a result.")
    ] = None
    threads: Annotated[int | None, Field(ge=1, le=1024), Flag("N", "CPU threads for each rank.")] = None
    micro_batch: Annotated[
        int | None, Field(ge=1), Flag("N", "Images in one forward pass. The global batch is accumulated.")
    ] = None
    compile: Annotated[bool | None, Flag(None, "torch.compile. By default, on a GPU only.")] = None
    cuda_graph: Annotated[
        bool | None,
        Flag(None, "Launch each step's passes as one CUDA graph. By default, on a GPU at up to 64 px."),
    ] = None
    checkpoint_minutes: Annotated[float, Field(ge=0, le=1e6), Flag("M", "Time between checkpoints.")] = (
        DEFAULT_CHECKPOINT_MINUTES
    )
    eval_every: Annotated[
        float,
        Field(gt=0, le=1e6),
        Flag("EPOCHS", "Time between evaluations, such as 0.25 or 10. By default, 1."),
    ] = 1.0

    @field_validator("eval_every")
    @classmethod
    def _whole_above_one(cls, epochs: float) -> float:
        if epochs > 1 and epochs % 1:
            raise ValueError("give a share of an epoch, such as 0.25, or a whole number of epochs")
        return epochs


class Options(Execution):
    """Those of a planned run."""

    device: DeviceType
    # This one included, on the same machine or in the same job.
    runs_at_once: int = 1
