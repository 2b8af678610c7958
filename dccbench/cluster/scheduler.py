"""SLURM's own commands. Only squeue is asked about jobs, since many sites have no sacct."""

import hashlib
import logging
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dccbench.cluster.environment import clean_environment
from dccbench.errors import InputError
from dccbench.records.formats import Job, Stored
from dccbench.records.jobs import Queue, QueuedJob

log = logging.getLogger(__name__)

# Under an output folder, this holds each submission's code, scripts and logs.
SLURM_FOLDER = "slurm"
# A job that wants to be requeued leaves its id with this suffix among the logs.
REQUEUE_SUFFIX = ".requeue"
TIMEOUT_S = 60
ENDING_PATIENCE_S = 600
POLL_S = (2, 60)
SILENCE_PATIENCE_S = 900


class Site(Stored):
    """Where a folder's jobs went, for the commands that get no profile. Empty is the local cluster."""

    FILE_NAME = "site.json"

    cluster: str


def cluster_of(out: Path) -> str:
    site = Site.read(out / SLURM_FOLDER)
    return site.cluster if site else os.environ.get("SLURM_CLUSTERS", "")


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


def call(program: str, *arguments: str, cluster: str, script: str = "") -> str:
    require(program)
    try:
        done = subprocess.run(
            [program, *([f"--clusters={cluster}"] if cluster else []), *arguments],
            input=script,
            env=clean_environment(),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{program} gave no answer in {TIMEOUT_S} s. Try again when SLURM is back."
        ) from None
    if done.returncode:
        raise InputError(f"{program} failed: {complaint(done.stderr)}")
    return done.stdout


def complaint(stderr: str) -> str:
    lines = (line.rpartition("error: ")[2].strip() for line in stderr.splitlines())
    return "; ".join(dict.fromkeys(line for line in lines if line))


def queued_jobs(out: Path, cluster: str | None = None) -> Queue:
    flags = ("--noheader", "--all", "--array", "--states=all", f"--name={job_name(out)}", "--format=%i|%T|%r")
    listing = call("squeue", *flags, cluster=cluster_of(out) if cluster is None else cluster)
    # Another cluster's listing starts with its name.
    rows = (line.strip().split("|", 2) for line in listing.splitlines() if "|" in line)
    return Queue({job_id: QueuedJob(state, reason) for job_id, state, reason in rows})


def time_limit_minutes(partition: str, cluster: str) -> float:
    """Return the longest limit among these comma-separated partitions, or the default partition's."""
    limits = []
    for line in call("sinfo", "--noheader", "--all", "--format=%P|%l", cluster=cluster).splitlines():
        name, _, limit = line.strip().partition("|")
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            clock = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
            days, hours, minutes = map(int, clock.groups("0")) if clock else (math.inf, 0, 0)
            limits.append(1440 * days + 60 * hours + minutes)
    return max(limits, default=math.inf)


def active_jobs(out: Path, cluster: str | None = None) -> Queue:
    return Queue({job_id: job for job_id, job in queued_jobs(out, cluster).items() if job.is_active})


def settled_jobs(out: Path) -> Queue:
    """Return the active jobs once none is COMPLETING, which a cancelled and a requeued job both pass."""
    started, is_told = time.monotonic(), False
    while True:
        queue = active_jobs(out)
        if not (ending := [job_id for job_id, job in queue.items() if job.state == "COMPLETING"]):
            return queue
        if time.monotonic() - started > ENDING_PATIENCE_S:
            raise InputError(f"job {ending[0]} is still ending. Submit again once it has left the queue.")
        if not is_told:
            log.info("Waiting for %d job(s) to end.", len(ending))
            is_told = True
        _pause(started)


@dataclass(frozen=True)
class JobHandle:
    """The jobs that are recorded in these folders: a suite's runs, a sweep, or `doctor`'s questions."""

    out: Path
    folders: Sequence[Path]
    # Whether to wait for the folder's other jobs too, such as the one that writes the tables.
    has_followers: bool = False

    def active(self, queue: Queue) -> Queue:
        """A follower that is kept waiting is left out, since a QoS may never let it start."""
        own = {record.job_id for folder in self.folders if (record := Job.read(folder))}
        return Queue(
            (job_id, job)
            for job_id, job in queue.items()
            if job.is_active and (job_id in own or (self.has_followers and not job.is_kept_waiting))
        )

    def wait(
        self,
        describe: Callable[[Queue], str],
        patience_s: Callable[[QueuedJob], float] = lambda job: math.inf,
    ) -> None:
        """Log each new description until every job has ended, or has used up its patience."""
        started = answered = time.monotonic()
        last_line = ""
        while True:
            try:
                queue = queued_jobs(self.out)
            except InputError as error:
                if time.monotonic() - answered > SILENCE_PATIENCE_S:
                    raise
                log.warning("%s Trying again.", error)
            else:
                answered = time.monotonic()
                if all(answered - started >= patience_s(job) for job in self.active(queue).values()):
                    return
                if (line := describe(queue)) != last_line:
                    log.info("%s", last_line := line)
            _pause(started)

    def cancel(self) -> None:
        if job_ids := self.active(queued_jobs(self.out)):
            call("scancel", *job_ids, cluster=cluster_of(self.out))


def _pause(started: float) -> None:
    """Every question costs the controller, so ask less often as a wait goes on."""
    shortest, longest = POLL_S
    time.sleep(min(longest, shortest + (time.monotonic() - started) / 4))


def cancel(out: Path) -> list[str]:
    """Cancel this folder's jobs, and return their ids."""
    if job_ids := list(active_jobs(out)):
        # Waiting jobs go first, or they would start as the running ones ended.
        for states in (["--state=PENDING"], []):
            call("scancel", f"--name={job_name(out)}", *states, cluster=cluster_of(out))
    return job_ids
