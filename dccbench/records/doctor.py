"""What `doctor` or a first launch found of a machine, what a study keeps of it, and where."""

import logging
from collections.abc import Hashable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from dccbench.errors import InputError
from dccbench.records.folder import cache_folder
from dccbench.records.formats import Record, Stored, now
from dccbench.spec.budget import Precision
from dccbench.spec.files import digest
from dccbench.spec.options import DeviceType

# A smaller lead is within the timing's noise.
LEAST_SPEEDUP = 1.02

StepPath = Literal["torch.compile", "CUDA graph"]

log = logging.getLogger(__name__)


class Machine(Record):
    """A verdict holds while all of this is the same."""

    device: DeviceType
    name: str
    libraries: dict[str, str]
    kernels_sha256: str

    @property
    def verdict_folder(self) -> Path:
        return cache_folder() / "doctor" / digest(self.model_dump())[:16]


class TritonCase(Record):
    """The kernels are compiled anew for each of these, so one says nothing of another."""

    precision: Precision
    grid: tuple[int, int]


class _Trial(Record):
    right: bool
    # Of a training step, over the one without it.
    speedup: float | None = None


class TritonTrial(_Trial):
    case: TritonCase

    @property
    def key(self) -> Hashable:
        return self.case

    def __str__(self) -> str:
        return "the Triton kernels for {}×{} tokens".format(*self.case.grid)


class PathTrial(_Trial):
    path: StepPath
    precision: Precision

    @property
    def key(self) -> Hashable:
        return self.path, self.precision

    def __str__(self) -> str:
        return self.path


class GpuVerdict(Stored):
    """Which fast paths agree with their plain twins on a machine. Version 1 has Triton's trials alone."""

    FILE_NAME = "verdict.json"

    format_version: int = 2
    machine: Machine
    triton: tuple[TritonTrial, ...] = ()
    paths: tuple[PathTrial, ...] = ()
    time: datetime = Field(default_factory=now)

    @classmethod
    def of(cls, machine: Machine) -> Self:
        """A machine that is new here has no trials."""
        try:
            stored = cls.read(machine.verdict_folder)
        except (InputError, OSError):
            log.warning("Ignoring the unreadable verdict in %s.", machine.verdict_folder)
            stored = None
        return stored or cls(machine=machine)

    @property
    def trials(self) -> tuple[TritonTrial | PathTrial, ...]:
        return (*self.triton, *self.paths)

    def with_trials(self, newer: Iterable[TritonTrial | PathTrial]) -> "GpuVerdict":
        """Those of other paths, grids and precisions still hold."""
        trials = {trial.key: trial for trial in (*self.trials, *newer)}.values()
        return GpuVerdict(
            machine=self.machine,
            triton=tuple(trial for trial in trials if isinstance(trial, TritonTrial)),
            paths=tuple(trial for trial in trials if isinstance(trial, PathTrial)),
        )

    @property
    def use_triton(self) -> tuple[TritonCase, ...]:
        return tuple(each.case for each in self.triton if each.right and (each.speedup or 0) > LEAST_SPEEDUP)

    def wrong_paths(self, precision: Precision) -> set[StepPath]:
        return {each.path for each in self.paths if each.precision == precision and not each.right}


class StudyBackends(Stored):
    """Where the runs of one study or budget in an output folder use Triton. The first to start writes it."""

    FILE_NAME = "backends.json"

    triton: tuple[TritonCase, ...]


class CheckResult(Record):
    check: str
    state: Literal["passed", "failed", "skipped"]
    detail: str
    fix: str | None = None
    # Over the plain twin.
    speedup: float | None = None


class ModelEstimate(Record):
    """Hours and disk are for all of an arm's trials and seeds."""

    model: str
    images_per_second: float
    hours: float | None
    disk_bytes: int


class Estimate(Record):
    """The totals are None unless every model has its figure."""

    suite: str
    unit: Literal["GPU-hours", "core-hours"]
    models: tuple[ModelEstimate, ...]
    hours: float | None
    disk_bytes: int | None
    assumptions: tuple[str, ...]


class Diagnosis(Stored):
    """What `doctor --json` prints, and a job's answer."""

    FILE_NAME = "doctor.json"

    host: str | None = None
    findings: tuple[CheckResult, ...]
    verdict: GpuVerdict | None = None
    estimate: Estimate | None = None

    @property
    def failures(self) -> list[CheckResult]:
        return [finding for finding in self.findings if finding.state == "failed"]
