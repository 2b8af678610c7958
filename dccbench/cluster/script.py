"""Turn a profile into submitit executors, and so into sbatch scripts."""

import math
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit
from submitit.slurm.slurm import _make_sbatch_string

from dccbench.cluster.scheduler import LAUNCH_MARK, job_name
from dccbench.errors import InputError
from dccbench.spec.cluster import Profile

TABLES_MINUTES = 10


class Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        """Let `--dry-run` print a script on a machine without SLURM."""
        return 1

    @property
    def _submitit_command_str(self) -> str:
        return f"{self.python} -u -m dccbench.cluster.entry {shlex.quote(str(self.folder))}"

    def script(self, array_size: int = 1) -> str:
        """Return the text that submitting this many jobs would give sbatch."""
        map_count = array_size if array_size > 1 else None
        return _make_sbatch_string(
            self._submitit_command_str, self.folder, map_count=map_count, **self.parameters
        )


def check_path(out: Path) -> None:
    if not str(out).isprintable() or set(str(out)) & set("%\\"):
        raise InputError(f"{out}: SLURM rewrites %, \\ and line breaks in log paths. Choose another --out.")


def main_executor(profile: Profile, out: Path, submission: Path) -> Executor:
    gpus = f"{profile.gpu_type}:{profile.gpus_per_node}" if profile.gpu_type else profile.gpus_per_node
    return _executor(
        profile,
        out,
        submission,
        # One dead rank would leave the rest waiting. Since SLURM 22.05, srun needs the CPU count too.
        srun_args=["--kill-on-bad-exit=1", f"--cpus-per-task={profile.cpus_per_task}"],
        # Held until each task's record and dependency are in place.
        flags={"hold": True, "requeue": True},
        partition=profile.partition,
        constraint=profile.constraint,
        time=profile.time_minutes,
        nodes=profile.nodes,
        ntasks_per_node=profile.tasks_per_node,
        cpus_per_task=profile.cpus_per_task,
        gpus_per_node=gpus if profile.gpus_per_node else None,
        mem=profile.memory_gb and f"{math.ceil(profile.memory_gb * 1024)}M",
        array_parallelism=profile.max_parallel,
    )


def tables_executor(profile: Profile, out: Path, submission: Path, after: list[str]) -> Executor:
    return _executor(
        profile,
        out,
        submission,
        srun_args=[],
        flags={"exclusive": False, "gres": False},
        partition=profile.tables_partition or profile.partition,
        time=min(TABLES_MINUTES, profile.time_minutes),
        ntasks_per_node=1,
        cpus_per_task=1,
        dependency=after and f"afterany:{':'.join(after)}",
    )


def _executor(
    profile: Profile,
    out: Path,
    submission: Path,
    srun_args: list[str],
    flags: dict[str, bool],
    **resources: Any,
) -> Executor:
    executor = Executor(submission / "logs")
    extra = {key.replace("_", "-"): value for key, value in profile.sbatch.items()} | flags
    chosen = {"account": profile.account, "qos": profile.qos, **resources}
    executor.update_parameters(
        job_name=job_name(out),
        wckey=None,
        stderr_to_stdout=True,
        signal_delay_s=profile.signal_seconds,
        setup=[f"echo {shlex.quote(LAUNCH_MARK)}", *profile.setup],
        # `python -m` imports from the working folder first, so this selects the snapshot.
        srun_args=[f"--chdir={submission / 'code'}", *srun_args],
        additional_parameters={key: value for key, value in extra.items() if value is not False},
        **{key: value for key, value in chosen.items() if value},
    )
    return executor


@contextmanager
def submitting_environment(profile: Profile) -> Iterator[None]:
    """Hide the variables that would overrule the script. submitit's clean_env would drop SLURM_CONF too."""
    options = ["job_name", "output", "error", "signal", "no_requeue", "timelimit"]
    options += [key for key in ("partition", "account", "qos", "constraint") if getattr(profile, key)]
    # PYTHONSAFEPATH would keep jobs from importing the snapshot.
    hidden = ["PYTHONSAFEPATH", *(f"SBATCH_{option.upper()}" for option in options)]
    if "SLURM_JOB_ID" in os.environ:
        hidden += [key for key in os.environ if re.match("SRUN_|SLURM_(?!CONF)", key)]
    saved = {key: os.environ.pop(key) for key in hidden if key in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved)
