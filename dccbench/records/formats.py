"""What the JSON files in a run folder hold. docs/records.md explains the less plain fields."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dccbench.errors import InputError
from dccbench.records.atomic import write_atomically
from dccbench.records.privacy import PortablePath, PortableText
from dccbench.spec.budget import Precision
from dccbench.spec.run import RunSpec

RECORD_VERSION = 4
Percent = Annotated[float, Field(ge=0, le=100)]


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, serialize_by_alias=True)


class Stored(Record):
    FILE_NAME: ClassVar[str]

    # A kind of file that has changed overrides this default with its newest version.
    format_version: int = 1

    @classmethod
    def newest_version(cls) -> int:
        return int(cls.model_fields["format_version"].default)

    @classmethod
    def parse(cls, text: str | bytes, origin: Path) -> Self:
        try:
            if (version := json.loads(text)["format_version"]) > cls.newest_version():
                problem = f"format version {version} is newer than this release reads. Upgrade dccbench."
            else:
                return cls.model_validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            problem = f"damaged at {key} ({fault['msg']}). Restore it, or delete it and launch again."
        except (ValueError, KeyError, TypeError, RecursionError):
            problem = "not a whole dccbench record. Restore it, or delete it and launch again."
        raise InputError(f"{origin}: {problem}")

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls.load(folder / cls.FILE_NAME)
        except FileNotFoundError:
            return None

    def write(self, folder: Path, *, durable: bool = True) -> None:
        write_atomically(folder / self.FILE_NAME, self.model_dump_json(indent=1) + "\n", durable=durable)

    @classmethod
    def remove(cls, folder: Path) -> None:
        (folder / cls.FILE_NAME).unlink(missing_ok=True)


class Code(Record):
    version: str
    source_sha256: str
    commit: str | None = None
    uncommitted_changes: bool | None = None


class Hardware(Record):
    device: str
    name: str
    ranks: int
    threads: int
    platform: str
    # A CPU's widest vectors, such as "AVX2".
    instructions: str | None = None
    # Whether linear layers in fp32 go through oneDNN.
    onednn_linear: bool = False


class Launch(Record):
    """One stretch of training. A run has more than one when it was resumed."""

    started: datetime
    first_step: int
    command: tuple[PortableText, ...]
    code: Code
    libraries: dict[str, str]
    hardware: Hardware
    workers: int
    micro_batch: int
    compiled: bool
    cuda_graph: bool = False
    # Those that the Fourier mixers used.
    backends: tuple[str, ...] = ()
    # Where the data was read, before any staging.
    data: PortablePath | None = None
    # With more than one, the run's speed is that of a shared machine.
    runs_at_once: int = 1

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        """The first release recorded the data's path only as part of the command."""
        given = re.findall(r"\0--data[\0=]([^\0]+)", "\0".join(values["command"]))
        return {"data": given[-1] if given else None} | values


class CountCaveats(Record):
    """Why `macs` is not simply what was counted."""

    # Operations with no formula, and modules whose work could not be seen.
    uncounted: tuple[str, ...] = ()
    # The part of `macs` that modules stated for themselves. None if no module did.
    declared_macs: int | None = None
    # The mixers' arithmetic that is no MAC, where there is too much of it to pass over.
    elementwise_ops: int = 0

    @property
    def macs_note(self) -> str:
        """What must be said wherever the MACs are shown. Empty for a plain count."""
        notes = []
        if self.uncounted:
            notes.append(f"incomplete, without {', '.join(self.uncounted)}")
        if self.elementwise_ops:
            notes.append(f"leaves out {self.elementwise_ops:,} elementwise operations")
        if self.declared_macs is not None:
            notes.append(f"{self.declared_macs:,} MACs are declared by the model, not counted")
        return "; ".join(notes)


class Cost(CountCaveats):
    """For one image. `macs_without_fft` leaves out transforms and filter products, as the papers do."""

    params: int
    macs: int
    macs_without_fft: int


class Epoch(Record):
    epoch: int
    step: int
    lr: float
    train_loss: float
    top1: Percent
    top5: Percent
    evaluated: int


class Planned(Stored):
    """Written first, so that a run which never finishes is still known."""

    FILE_NAME = "spec.json"

    format_version: int = RECORD_VERSION
    spec: RunSpec


class Result(CountCaveats, Stored):
    """Written last: its presence means that the run finished."""

    FILE_NAME = "result.json"

    format_version: int = RECORD_VERSION
    suite: str
    model: str
    seed: int
    steps: int
    top1: Percent
    top5: Percent
    evaluated: int
    train_loss: float
    params: int
    macs: int
    macs_without_fft: int
    precision: Precision
    batch_fingerprint: str
    pixel_checksum: str
    images_per_second: float
    wall_time_s: float
    # The first release recorded none of these three.
    skipped_steps: int | None = None
    batch_norm: bool | None = None
    weights_sha256: str | None = None
    # Such as "dropout 0.1": what the model brings beside the budget's. None if it was not checked.
    own_regularisation: tuple[str, ...] | None = None
    launches: tuple[Launch, ...]
    spec: RunSpec


class Failure(Stored):
    FILE_NAME = "failure.json"

    cause: PortableText
    traceback: PortableText = ""
    # The cause is only that another rank went away.
    lost_a_rank: bool = False
    # The loss or the logits were no longer numbers.
    diverged: bool = False
    time: datetime = Field(default_factory=now)


class Progress(Stored):
    FILE_NAME = "progress.json"

    step: int
    steps: int
    loss: float | None = None
    top1: Percent | None = None
    images_per_second: float | None = None
    seconds_left: float | None = None
    restarts: int = 0
    stopped_by: str | None = None
    job_id: str | None = None
    time: datetime = Field(default_factory=now)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """This file is written too often to be flushed, so a crash can leave it empty. Nothing needs it."""
        try:
            return super().read(folder)
        except InputError:
            return None


class Job(Stored):
    FILE_NAME = "job.json"

    job_id: str
    # Relative to the output folder. Each rank's log starts with this.
    log_prefix: str
    # Whether the job trains other runs too.
    is_shared: bool = False
    time: datetime = Field(default_factory=now)


def clock_text(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{whole_seconds:02d}"
