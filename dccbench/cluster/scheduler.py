"""SLURM's own commands. Only squeue is asked about jobs, since many sites have no sacct."""

import hashlib
import logging
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dccbench.errors import InputError

log = logging.getLogger(__name__)

# Under an output folder, this holds each submission's code, scripts and logs.
SLURM_FOLDER = "slurm"
# A requeued job appends to its log, so each launch begins by writing this there.
LAUNCH_MARK = "dccbench: launching"
TIMEOUT_S = 60
ENDING_PATIENCE_S = 600
POLL_S = (1, 30)
SILENCE_PATIENCE_S = 900
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


@dataclass(frozen=True)
class QueuedJob:
    state: str
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDED


# Jobs by id, with those that ended in the last few minutes.
Queue = dict[str, QueuedJob]


def job_name(out: Path) -> str:
    """Jobs are found by a name made from their folder. Ids get reused, and copied with a folder."""
    return f"dccbench-{hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:12]}"


def is_installed() -> bool:
    return shutil.which("squeue") is not None


def require(*programs: str) -> None:
    for program in programs:
        if shutil.which(program) is None:
            raise InputError(
                f"{program} is not on PATH. Do this on a SLURM login node, or use `dccbench run`."
            )


def call(*command: str, script: str | None = None) -> str:
    require(command[0])
    # These would filter or reshape what the commands see.
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))
    }
    try:
        done = subprocess.run(
            command,
            input=script or "",
            env=environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{command[0]} gave no answer in {TIMEOUT_S} s. Try again when SLURM is back."
        ) from None
    if done.returncode:
        raise InputError(f"{command[0]} failed: {complaint(done.stderr)}")
    return done.stdout


def complaint(stderr: str) -> str:
    lines = (line.rpartition("error: ")[2].strip() for line in stderr.splitlines())
    return "; ".join(dict.fromkeys(line for line in lines if line))


def queued_jobs(out: Path) -> Queue:
    name = job_name(out)
    listing = call(
        "squeue", "--noheader", "--all", "--array", "--states=all", f"--name={name}", "--format=%i|%T|%r"
    )
    rows = (line.strip().split("|", 2) for line in listing.splitlines() if line.strip())
    return {job_id: QueuedJob(state, reason) for job_id, state, reason in rows}


def time_limit_minutes(partition: str) -> float:
    """Return the longest limit among these comma-separated partitions, or the default partition's."""
    limits = []
    for line in call("sinfo", "--noheader", "--all", "--format=%P|%l").splitlines():
        name, _, limit = line.strip().partition("|")
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            clock = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
            days, hours, minutes = map(int, clock.groups("0")) if clock else (math.inf, 0, 0)
            limits.append(1440 * days + 60 * hours + minutes)
    return max(limits, default=math.inf)


def active_ids(out: Path) -> list[str]:
    return [job_id for job_id, job in queued_jobs(out).items() if job.is_active]


def wait_for_ending_jobs(out: Path) -> None:
    """A cancelled job and a requeued one both pass through COMPLETING, and only time tells them apart."""
    for waited_s in range(ENDING_PATIENCE_S):
        ending = [job_id for job_id, job in queued_jobs(out).items() if job.state == "COMPLETING"]
        if not ending:
            return
        if not waited_s:
            log.info("Waiting for %d job(s) to end.", len(ending))
        time.sleep(1)
    raise InputError(f"job {ending[0]} is still ending. Submit again once it has left the queue.")


def wait_for_jobs(out: Path, describe: Callable[[Queue], str], only: str | None = None) -> None:
    """Log each new description until the folder's jobs, or `only` that one, have left the queue."""
    started = answered = time.monotonic()
    last_line = ""
    while True:
        try:
            queue = queued_jobs(out)
        except InputError as error:
            if time.monotonic() - answered > SILENCE_PATIENCE_S:
                raise
            log.warning("%s Trying again.", error)
        else:
            if not any(job.is_active for job_id, job in queue.items() if only in (None, job_id)):
                return
            if (line := describe(queue)) != last_line:
                log.info("%s", last_line := line)
            answered = time.monotonic()
        shortest, longest = POLL_S
        time.sleep(min(longest, shortest + (time.monotonic() - started) / 30))


def cancel(out: Path) -> list[str]:
    """Cancel this folder's jobs, and return their ids."""
    if job_ids := active_ids(out):
        # Waiting jobs go first, or they would start as the running ones ended.
        for states in (["--state=PENDING"], []):
            call("scancel", f"--name={job_name(out)}", *states)
    return job_ids
