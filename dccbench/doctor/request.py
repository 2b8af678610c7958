"""What `doctor` was asked. It is plain data, so a SLURM job can be handed it."""

from dataclasses import dataclass
from pathlib import Path

from dccbench.spec.options import DeviceType
from dccbench.spec.suite import DIGITS, Suite, load_suite


@dataclass(frozen=True)
class Request:
    suite: Suite | None
    data: str | None
    out: Path
    device: DeviceType | None = None
    # How many ranks the job has. None outside a job.
    job_ranks: int | None = None

    @classmethod
    def of(cls, suite: str | None, data: str | None, out: Path) -> "Request":
        """Paths become absolute, since a job has another working folder."""
        if data and data != DIGITS:
            data = str(Path(data).expanduser().absolute())
        loaded = None if suite is None else load_suite(suite, data=data)
        return cls(loaded, loaded.data if loaded else data, out.expanduser().resolve())
