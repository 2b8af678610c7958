"""Where a SLURM job stands, from the queue's listing and the end of the job's log."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dccbench.records.formats import Failure, Job

State = Literal["finished", "running", "failed", "stopped", "pending", "cancelled", "unknown"]
# What a program should test. The reason beside it is for people, and may be reworded.
Cause = Literal[
    "not_started",
    "in_queue",
    "not_queued",
    "saved",
    "process_gone",
    "busy",
    "error",
    "diverged",
    "all_diverged",
    "out_of_memory",
    "time_limit",
    "ended_by_slurm",
    "cancelled",
    "no_answer",
]

# A requeued job appends to its log, so each launch begins by writing this there.
LAUNCH_MARK = "dccbench: launching"
LOG_TAIL_BYTES = 20_000
_ENDED_BY_SLURM = ("BOOT_FAIL", "DEADLINE", "NODE_FAIL", "PREEMPTED")
_ENDED = {*_ENDED_BY_SLURM, "CANCELLED", "COMPLETED", "FAILED", "OUT_OF_MEMORY", "TIMEOUT"}
# Newer versions put the time where slurmstepd's name was.
_SLURMS_OWN = re.compile(r"srun:|slurmstepd|\[\d{4}-\d\d-\d\dT[\d:.]+\] error:")


@dataclass(frozen=True)
class QueuedJob:
    state: str
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDED

    @property
    def is_kept_waiting(self) -> bool:
        """By the site's load or limits, which can last for good, and not by another job."""
        return self.state == "PENDING" and self.reason not in ("None", "Dependency")


class Queue(dict[str, QueuedJob]):
    """Jobs by id, with those that ended in the last few minutes."""


class UnansweredQueue(Queue):
    """SLURM could not be asked, so a job that is not listed may still be there."""


@dataclass(frozen=True)
class Status:
    """Of a run or a job."""

    state: State
    cause: Cause | None = None
    reason: str | None = None
    job_id: str | None = None
    log: str | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ("pending", "running")


def job_status(out: Path, job: Job, queue: Queue, failure: Failure | None = None) -> Status:
    """Return the status of a job of any kind whose work is unfinished."""
    queued, log = (
        queue.get(job.job_id),
        min(out.glob(f"{glob.escape(job.log_prefix)}*_log.out"), default=None),
    )
    if queued and queued.state in ("RUNNING", "COMPLETING"):
        status = Status("running")
    elif queued and queued.is_active:
        status = Status("pending", "in_queue", queued.reason if queued.state == "PENDING" else queued.state)
    elif isinstance(queue, UnansweredQueue) and not failure:
        status = Status("unknown", "no_answer", "squeue is missing here, or did not answer")
    else:
        status = ended_job(failure, queued, log)
    return Status(status.state, status.cause, status.reason, job.job_id, str(log) if log else None)


def failed(failure: Failure) -> Status:
    return Status("failed", "diverged" if failure.diverged else "error", failure.cause)


def ended_job(failure: Failure | None, queued: QueuedJob | None, log: Path | None) -> Status:
    """Explain a job that has left the queue with its work unfinished."""
    text = _last_launch(log) if log else ""
    # srun names the task that died first. The ranks that outlived it can only say that they lost it.
    died = re.search(r"srun: error: (\S+): tasks? ([\d,-]+): (?!Exited with|Terminated)(.+)", text)
    # SLURM 25.05 added "DUE to SIGNAL Terminated", in that spelling.
    ended = re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(?: DUE TO (.+?))? \*\*\*", text, re.IGNORECASE)
    due_to = (ended[1] or "SIGNAL").upper() if ended else ""
    state = queued.state if queued else None
    if state == "CANCELLED" or (state is None and due_to.startswith("SIGNAL")):
        return Status("cancelled", "cancelled", "by scancel")
    if state == "OUT_OF_MEMORY" or re.search("oom[-_]kill", text):
        return Status("failed", "out_of_memory", "out of host memory. Raise memory_gb")
    if failure and not (died and failure.lost_a_rank):
        return failed(failure)
    if state == "TIMEOUT" or due_to == "TIME LIMIT":
        reason = "reached the time limit before it could requeue itself. Raise warning_seconds"
        return Status("failed", "time_limit", reason)
    if due_to == "JOB REQUEUE":
        return Status("cancelled", "cancelled", "left the queue after it was requeued")
    if (due_to and not state) or state in _ENDED_BY_SLURM:
        reason = f"ended by SLURM: {(state or due_to).lower().replace('_', ' ')}"
        return Status("failed", "ended_by_slurm", reason)
    if died:
        return Status("failed", "error", f"rank {died[2]} on {died[1]}: {died[3]}")
    if not log and not state:
        reason = "left the queue with no log: cancelled, or the nodes cannot write to this folder"
        return Status("cancelled", "cancelled", reason)
    if not log:
        return Status("failed", "error", "ended with no log. The nodes must be able to write here")
    lines = [line for line in text.splitlines() if line.strip() and not _SLURMS_OWN.match(line)]
    reason = lines[-1].strip() if lines else "ended before Python began. Check the profile's setup"
    return Status("failed", "error", reason)


def _last_launch(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace").rpartition(LAUNCH_MARK)[2]
