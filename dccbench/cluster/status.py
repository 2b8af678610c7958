"""Where each run in a folder stands, from its files, its lock, the queue and its log."""

import glob
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dccbench.cluster import scheduler
from dccbench.cluster.scheduler import LAUNCH_MARK, QueuedJob
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.folder import LOCK, StoredRun, read_runs
from dccbench.records.formats import Failure, Job, Progress

State = Literal["finished", "running", "pending", "stopped", "cancelled", "failed", "unknown"]

LOG_TAIL_BYTES = 20_000
POLL_S = (1, 30)
PATIENCE_S = 900

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunStatus:
    run: str
    suite: str
    model: str
    seed: int
    state: State
    step: int
    steps: int
    top1: float | None
    seconds_left: float | None
    restarts: int
    job_id: str | None
    # Why a job is pending, or why a run ended early.
    reason: str | None
    log: str | None


def read_status(out: Path) -> list[RunStatus]:
    # The queue is read first: a job that ends in between has its result by the time its folder is read.
    submitted = any(not (job.parent / "result.json").exists() for job in out.glob(f"runs/*/{Job.FILE_NAME}"))
    queue = read_queue(out) if submitted else None
    return [_status(out, run, queue) for run in read_runs(out)]


def read_queue(out: Path) -> dict[str, QueuedJob] | None:
    """Return the folder's jobs by id, or None if SLURM cannot be asked."""
    if scheduler.is_installed():
        try:
            return scheduler.queued_jobs(scheduler.job_name(out))
        except InputError as error:
            log.warning("%s", error)
    return None


def job_logs(out: Path, job: Job) -> list[Path]:
    return sorted(out.glob(f"{glob.escape(job.log_prefix)}*_log.out"))


def wait_for_jobs(out: Path, on_poll: Callable[[list[RunStatus]], None]) -> None:
    """Return once none of the folder's jobs is in the queue."""

    def any_active() -> bool:
        active = scheduler.active_ids(out)
        on_poll(read_status(out))
        return bool(active)

    poll_while(any_active)


def poll_while(is_active: Callable[[], bool]) -> None:
    """Ask less often as time passes. A controller's short absence is waited out."""
    started = answered = time.monotonic()
    while True:
        try:
            if not is_active():
                return
            answered = time.monotonic()
        except InputError as error:
            if time.monotonic() - answered > PATIENCE_S:
                raise
            log.warning("%s Trying again.", error)
        shortest, longest = POLL_S
        time.sleep(min(longest, shortest + (time.monotonic() - started) / 30))


def _status(out: Path, run: StoredRun, queue: dict[str, QueuedJob] | None) -> RunStatus:
    progress, job = Progress.read(run.folder), Job.read(run.folder)
    queued = queue.get(job.job_id) if job and queue else None
    if (
        job
        and progress
        and not progress.job_id
        and progress.time > job.time
        and not (queued and queued.is_active)
    ):
        job = None  # the run has since been launched by hand
    logs = job_logs(out, job) if job else []

    state: State
    reason = None
    if run.result:
        state = "finished"
    elif queued and queued.is_active:
        state = "running" if queued.state in ("RUNNING", "COMPLETING") else "pending"
        reason = queued.reason if queued.state == "PENDING" else None if state == "running" else queued.state
    elif lock.is_held(run.folder / LOCK):
        state = "running"
    elif job and (queue is not None or run.failure):
        state, reason = ended_job(run.failure, queued, logs)
    elif job:
        state, reason = "unknown", "squeue is missing here, or did not answer"
    elif run.failure:
        state, reason = "failed", run.failure.cause
    elif not progress:
        state, reason = "pending", "not started"
    else:
        state = "stopped"
        reason = f"saved on {progress.stopped_by}" if progress.stopped_by else "its process is gone"
    if state == "failed" and run.failure and not logs:
        logs = [run.folder / Failure.FILE_NAME]
    return RunStatus(
        run=run.folder.name,
        suite=run.spec.suite,
        model=run.spec.model.name,
        seed=run.spec.seed,
        state=state,
        step=run.result.steps if run.result else progress.step if progress else 0,
        steps=run.spec.steps,
        top1=run.result.top1 if run.result else progress.top1 if progress else None,
        seconds_left=progress.seconds_left if progress and state == "running" else None,
        restarts=progress.restarts if progress else 0,
        job_id=job.job_id if job else None,
        reason=reason,
        log=str(logs[0]) if logs else None,
    )


def ended_job(failure: Failure | None, queued: QueuedJob | None, logs: list[Path]) -> tuple[State, str]:
    """Explain a job that has left the queue without finishing its run."""
    text = _last_launch(logs[0]) if logs else ""
    # srun names the task that died first. The ranks that outlived it can only say that they lost it.
    died = re.search(r"srun: error: (\S+): tasks? ([\d,-]+): (?!Exited with|Terminated)(.+)", text)
    ended = re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(?: DUE TO (.+?))? \*\*\*", text)
    cause = ended[1] if ended else None
    state = queued.state if queued else None
    if state == "CANCELLED" or (ended and cause in (None, "SIGNAL Terminated")):
        return "cancelled", "by scancel"
    if state == "OUT_OF_MEMORY" or re.search("oom[-_]kill", text):
        return "failed", "out of host memory. Raise memory_gb"
    if failure and not (died and failure.lost_a_rank):
        return "failed", failure.cause
    if state == "TIMEOUT" or cause == "TIME LIMIT":
        return "failed", "reached the time limit before it could requeue itself. Raise warning_seconds"
    if died and died[3].startswith("User defined signal 2"):
        return "failed", "the time limit's warning came before it had started. Raise time_minutes"
    if cause == "JOB REQUEUE":
        return "cancelled", "left the queue after it was requeued"
    if cause or state in ("BOOT_FAIL", "DEADLINE", "NODE_FAIL", "PREEMPTED"):
        return "failed", f"ended by SLURM: {(cause or state or '').lower()}"
    if died:
        return "failed", f"rank {died[2]} on {died[1]}: {died[3]}"
    if not logs and not state:
        return "cancelled", "left the queue with no log: cancelled, or the nodes cannot write to this folder"
    if not logs:
        return "failed", "ended with no log. The nodes must be able to write here"
    lines = [
        line for line in text.splitlines() if line.strip() and not line.startswith(("srun:", "slurmstepd"))
    ]
    return "failed", lines[-1].strip() if lines else "ended before Python began. Check the profile's setup"


def _last_launch(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace").rpartition(LAUNCH_MARK)[2]
