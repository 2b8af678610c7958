"""What the queue and the logs add to a folder's own account of its runs and its sweep."""

import glob
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from dccbench.cluster import scheduler
from dccbench.cluster.endings import ended_job
from dccbench.cluster.scheduler import SLURM_FOLDER, Queue
from dccbench.errors import InputError
from dccbench.records.folder import StoredRun, is_finished, read_runs
from dccbench.records.formats import Failure, Job, Progress
from dccbench.records.scaling import Scaling
from dccbench.study.status import RunStatus, State, folder_status

# A sweep's job leaves this in its submission's folder. scaling.json alone could be an earlier sweep's.
SWEEP_FINISHED = "finished"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobStatus:
    job_id: str
    state: State
    reason: str | None
    log: str | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ("pending", "running")


class SweepStatus(JobStatus):
    def __str__(self) -> str:
        line = f"Scaling sweep, job {self.job_id}: {self.state} ({self.reason})"
        return f"{line}\n  log: {self.log}" if self.log and not self.is_active else line


def job_status(out: Path, job: Job, queue: Queue | None, failure: Failure | None = None) -> JobStatus:
    """For a job of any kind whose work is unfinished. `queue` is None if SLURM could not be asked."""
    queued = queue.get(job.job_id) if queue else None
    logs = sorted(out.glob(f"{glob.escape(job.log_prefix)}*_log.out"))
    state: State
    if queued and queued.state in ("RUNNING", "COMPLETING"):
        state, reason = "running", None
    elif queued and queued.is_active:
        state, reason = "pending", queued.reason if queued.state == "PENDING" else queued.state
    elif queue is not None or failure:
        state, reason = ended_job(failure, queued, logs)
    else:
        state, reason = "unknown", "squeue is missing here, or did not answer"
    return JobStatus(job.job_id, state, reason, str(logs[0]) if logs else None)


def queue_if_needed(out: Path, has_other_jobs: bool = False) -> Queue | None:
    """Read it first: a job that ends in between has its result by the time its folder is read."""
    jobs = out.glob(f"runs/*/{Job.FILE_NAME}")
    is_needed = has_other_jobs or any(not is_finished(job.parent) for job in jobs)
    return _read_queue(out) if is_needed else None


def run_statuses(out: Path, queue: Queue | None) -> list[RunStatus]:
    return [_run_status(out, run, queue) for run in read_runs(out)]


def _run_status(out: Path, run: StoredRun, queue: Queue | None) -> RunStatus:
    progress, job = Progress.read(run.folder), Job.read(run.folder)
    if not job:
        return folder_status(run, progress)
    told = job_status(out, job, queue, run.failure)
    own = folder_status(run, progress, job.job_id if told.state in ("cancelled", "failed") else None)
    if not told.is_active and progress and not progress.job_id and progress.time > job.time:
        return own  # the run has since been launched by hand
    own = replace(own, job_id=job.job_id, log=told.log or own.log)
    if own.state == "finished" or (own.state == "running" and not told.is_active):
        return own
    if job.is_shared and own.state == "failed":
        return own  # whatever has become of the others
    seconds_left = progress.seconds_left if progress and told.state == "running" else None
    return replace(own, state=told.state, reason=told.reason, seconds_left=seconds_left)


def newest_sweep_job(out: Path) -> Job | None:
    """A run's job is recorded in the run's folder, and a sweep's in its submission's."""
    jobs = (Job.read(path.parent) for path in out.glob(f"{SLURM_FOLDER}/*/{Job.FILE_NAME}"))
    return max(filter(None, jobs), key=lambda job: job.time, default=None)


def sweep_status(out: Path, queue: Queue | None = None) -> SweepStatus | None:
    if not (job := newest_sweep_job(out)):
        return None
    told = job_status(out, job, _read_queue(out) if queue is None else queue)
    if ((out / job.log_prefix).parents[1] / SWEEP_FINISHED).exists():
        return SweepStatus(job.job_id, "finished", f"see {out / 'scaling.csv'}")
    reason = told.reason or "starting, or drawing its plots"
    if told.state == "running" and (record := Scaling.read(out)) and not record.finished:
        reason = f"{len(record.points)} of {record.planned} points"
    return SweepStatus(job.job_id, told.state, reason, told.log)


def _read_queue(out: Path) -> Queue | None:
    if scheduler.is_installed():
        try:
            return scheduler.queued_jobs(out)
        except InputError as error:
            log.warning("%s", error)
    return None
