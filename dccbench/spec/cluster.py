"""A cluster profile: the resources that each run's SLURM job asks for."""

import shlex
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dccbench.spec.files import Items, SpecFile, parse_settings, read_toml, validate
from dccbench.spec.options import DEFAULT_CHECKPOINT_MINUTES, DeviceType
from dccbench.spec.presets import locate

# Resuming, status and cancel depend on these, or a profile key of their own sets them.
_MANAGED_OPTIONS = {
    *(
        "account",
        "array",
        "chdir",
        "constraint",
        "cpus-per-task",
        "cpus-per-gpu",
        "dependency",
        "error",
        "gpus",
    ),
    *("gpus-per-node", "hold", "job-name", "mem", "no-requeue", "nodes", "ntasks", "ntasks-per-node"),
    *("open-mode", "output", "partition", "qos", "requeue", "signal", "time", "wait", "wrap"),
}
_OPEN_TO_THE_TABLES_JOB = {"account", "constraint", "mem", "qos"}


def _one_line(text: str) -> str:
    if not text.isprintable() or "\\" in text:
        raise ValueError("a line break or backslash cannot go in an #SBATCH line. Remove it")
    return text


def _one_command(text: str) -> str:
    if not text.strip().isprintable():
        raise ValueError("it is part of one command. Write it on one line")
    try:
        shlex.split(text)
    except ValueError:
        raise ValueError("a quote or backslash is left open. Close it") from None
    return text.strip()


# Account and partition names are often digits, and get typed without quotes.
Text = Annotated[
    str, BeforeValidator(lambda value: str(value) if type(value) is int else value), AfterValidator(_one_line)
]
SbatchOptions = dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]+$")], bool | Text]
ShellWords = Annotated[str, AfterValidator(_one_command)]


class Profile(SpecFile):
    """docs/cluster.md describes each key. Empty text leaves the choice to the cluster."""

    description: str = ""
    partition: Text
    nodes: int = Field(ge=1)
    gpus_per_node: int = Field(ge=0)
    time_minutes: int = Field(ge=1)
    account: Text = ""
    qos: Text = ""
    constraint: Text = ""
    gpu_type: Text = ""
    memory_gb: float | None = Field(default=None, gt=0)
    cpus_per_task: int = Field(default=2, ge=1)
    cpu_tasks_per_node: int = Field(default=1, ge=1)
    runs_per_job: int = Field(default=1, ge=1, le=256)
    max_parallel: int = Field(default=16, ge=1)
    checkpoint_minutes: float = Field(default=DEFAULT_CHECKPOINT_MINUTES, ge=0)
    warning_seconds: int | None = Field(default=None, ge=1, le=65535)
    tables_partition: Text = ""
    stage_to: str = ""
    setup: Items[str] = ()
    python: ShellWords = ""
    srun_options: ShellWords = ""
    sbatch: SbatchOptions = Field(default_factory=dict)
    tables_sbatch: SbatchOptions = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for_tables = (_MANAGED_OPTIONS - _OPEN_TO_THE_TABLES_JOB) | {"cluster", "clusters"}
        for table, managed in (("sbatch", _MANAGED_OPTIONS), ("tables_sbatch", for_tables)):
            for option in getattr(self, table):
                if option.replace("_", "-") in managed:
                    raise ValueError(f"{table}.{option} is set by dccbench or by another key here. Remove it")
        if self.runs_per_job > 1 and self.ranks > 1:
            raise ValueError(
                f"runs_per_job, or --jobs, is for runs of one rank, and these have {self.ranks}. "
                "Ask for one node and one GPU"
            )
        if self.warning_seconds and self.warning_seconds > 30 * self.time_minutes:
            raise ValueError("warning_seconds is over half of time_minutes. Lower it")
        # SLURM sends the warning up to 30 s early, and a job whose Python has not begun misses it.
        if self.warning_seconds and self.warning_seconds > 60 * self.time_minutes - 40:
            raise ValueError("warning_seconds leaves the job no time to start. Lower it")
        return self

    @property
    def cluster(self) -> str:
        """Which of a site's clusters runs the jobs. sbatch takes both spellings."""
        return str(self.sbatch.get("clusters") or self.sbatch.get("cluster") or "")

    @property
    def device(self) -> DeviceType:
        return "cuda" if self.gpus_per_node else "cpu"

    @property
    def tasks_per_node(self) -> int:
        return self.gpus_per_node or self.cpu_tasks_per_node

    @property
    def ranks(self) -> int:
        return self.nodes * self.tasks_per_node

    @property
    def jobs_at_once(self) -> int:
        return max(1, self.max_parallel // self.runs_per_job)

    @property
    def signal_seconds(self) -> int:
        """How long before the time limit the job is told to save and requeue."""
        return self.warning_seconds or min(180, 20 * self.time_minutes)


def load_profile(reference: str, settings: Sequence[str] = ()) -> Profile:
    path = locate("profile", reference)
    values = read_toml(path)
    validate(Profile, values, path)
    return validate(Profile, values | parse_settings("--slurm", settings), "--slurm")
