"""Turn a profile into submitit executors, and so into sbatch scripts.

The script makes a job's calls to SLURM, since its Python may be in a container that has none of SLURM.
submitit has no public way to show a script or to change its command, hence the bound on its version.
"""

import math
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import submitit
from submitit.slurm.slurm import _make_sbatch_string

from dccbench.cluster.environment import STEERING_PREFIXES
from dccbench.cluster.scheduler import REQUEUE_SUFFIX, job_name
from dccbench.errors import InputError
from dccbench.records.jobs import LAUNCH_MARK
from dccbench.spec.cluster import Profile

TABLES_MINUTES = 10
RETRY_S = 5

# The options in [sbatch] that ask for no resource, and so suit the tables job too.
_ABOUT_THE_OWNER = ("cluster", "clusters", "comment", "export", "mail-type", "mail-user", "wckey")
_ABOUT_THE_PARTITION = ("constraint", "exclude", "reservation")

# An array task's own id. SLURM_JOB_ID can name the whole array.
_OWN_ID = "dccbench_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
_ASK = "squeue --noheader --jobs=$dccbench_job"
# Either signal would end a wrapper around Python, or a Python that had not yet begun.
_SHIELD = """sh -c 'trap "" TERM USR2; exec "$@"' sh"""


class Executor(submitit.SlurmExecutor):
    def __init__(self, profile: Profile, submission: Path) -> None:
        super().__init__(submission / "logs", python=profile.python or shlex.quote(sys.executable))
        entry = submission / "code" / "dccbench" / "cluster" / "entry.py"
        words = (profile.srun_options, _SHIELD, self.python, "-P -u", shlex.quote(str(entry)))
        end_time = f'"$(SLURM_TIME_FORMAT=%s {_ASK} --format=%e)"'
        arguments = (end_time, str(profile.signal_seconds), shlex.quote(str(self.folder)))
        self._command = " ".join(filter(None, (*words, *arguments)))

    @classmethod
    def affinity(cls) -> int:
        """Let `--dry-run` print a script on a machine without SLURM."""
        return 1

    @property
    def _submitit_command_str(self) -> str:
        return self._command

    def script(self, array_size: int = 1) -> str:
        """Return the text that submitting this many jobs would give sbatch."""
        map_count = array_size if array_size > 1 else None
        return _make_sbatch_string(self._command, self.folder, map_count=map_count, **self.parameters)


def check_path(out: Path) -> None:
    if not str(out).isprintable() or set(str(out)) & set("%\\"):
        raise InputError(f"{out}: SLURM rewrites %, \\ and line breaks in log paths. Choose another --out.")


def main_executor(profile: Profile, out: Path, submission: Path) -> Executor:
    gpus = f"{profile.gpu_type}:{profile.gpus_per_node}" if profile.gpu_type else profile.gpus_per_node
    cpus = profile.cpus_per_task * profile.runs_per_job
    options = {
        **_dashed(profile.sbatch),
        "partition": profile.partition,
        "qos": profile.qos,
        "constraint": profile.constraint,
        "time": profile.time_minutes,
        "nodes": profile.nodes,
        "ntasks-per-node": profile.tasks_per_node,
        "cpus-per-task": cpus,
        "gpus-per-node": profile.gpus_per_node and gpus,
        "mem": profile.memory_gb and f"{math.ceil(profile.memory_gb * 1024)}M",
        # Held until each task's record and dependency are in place.
        "hold": True,
        "requeue": True,
    }
    # One dead rank would leave the rest waiting. Since SLURM 22.05, srun needs the CPU count too.
    srun_args = ["--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"]
    executor = _executor(profile, out, submission, options, srun_args)
    executor.update_parameters(
        array_parallelism=profile.jobs_at_once, teardown=_requeue_lines(executor.folder)
    )
    return executor


def tables_executor(
    profile: Profile, out: Path, submission: Path, qos: str, after: Sequence[str]
) -> Executor:
    kept = _ABOUT_THE_OWNER if profile.tables_partition else (*_ABOUT_THE_OWNER, *_ABOUT_THE_PARTITION)
    inherited = _dashed(profile.sbatch) | {"constraint": profile.constraint}
    options = {
        **{key: value for key, value in inherited.items() if key in kept},
        "partition": profile.tables_partition or profile.partition,
        "qos": qos,
        "time": min(TABLES_MINUTES, profile.time_minutes),
        "ntasks-per-node": 1,
        "cpus-per-task": 1,
        "dependency": after and f"afterany:{':'.join(after)}",
        **_dashed(profile.tables_sbatch),
    }
    return _executor(profile, out, submission, options, [])


def _executor(
    profile: Profile, out: Path, submission: Path, options: Mapping[str, object], srun_args: list[str]
) -> Executor:
    executor = Executor(profile, submission)
    # submitit would take the signal from a variable.
    options = {"account": profile.account, "signal": f"USR2@{profile.signal_seconds}", **options}
    # The variables come back where a site loads the login environment on the node.
    unset = "unset SLURM_CLUSTERS " + " ".join(f"${{!{prefix}@}}" for prefix in STEERING_PREFIXES)
    executor.update_parameters(
        job_name=job_name(out),
        wckey=None,
        stderr_to_stdout=True,
        setup=[f"echo {shlex.quote(LAUNCH_MARK)}", unset, _OWN_ID, *profile.setup],
        # srun would inherit sbatch's --export, and with NONE lose what the setup lines set.
        srun_args=["--export=ALL", f"--chdir={submission / 'code'}", *srun_args],
        additional_parameters={key: value for key, value in options.items() if value},
    )
    return executor


def _requeue_lines(logs: Path) -> list[str]:
    """A busy controller is tried until the time limit. Requeuing a cancelled job would revive it."""
    return [
        "dccbench_status=$?",
        f"if rm {shlex.quote(str(logs))}/${{dccbench_job}}{REQUEUE_SUFFIX} 2>/dev/null; then",
        f"  until state=$({_ASK} --format=%T) &&",
        f'    {{ [ "$state" != RUNNING ] || scontrol requeue $dccbench_job; }}; do sleep {RETRY_S}; done',
        "fi",
        "exit $dccbench_status",
    ]


def _dashed(options: Mapping[str, object]) -> dict[str, object]:
    return {key.replace("_", "-"): value for key, value in options.items()}
