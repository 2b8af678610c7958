"""Where a folder's scaling sweep stands, if it was submitted."""

import logging
from dataclasses import dataclass
from pathlib import Path

from dccbench.cluster import scheduler
from dccbench.cluster.scheduler import SLURM_FOLDER
from dccbench.cluster.status import State, ended_job, job_logs, poll_while, read_queue
from dccbench.records.formats import Job
from dccbench.records.scaling import Scaling

# The job leaves this in its submission's folder. scaling.json alone could be an earlier sweep's.
FINISHED = "finished"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepStatus:
    job_id: str
    state: State
    detail: str
    log: Path | None = None

    def __str__(self) -> str:
        line = f"Scaling sweep, job {self.job_id}: {self.state} ({self.detail})"
        return f"{line}\n  log: {self.log}" if self.log else line


def newest_sweep_job(out: Path) -> Job | None:
    """A run's job is recorded in the run's folder, and a sweep's in its submission's."""
    jobs = (Job.read(path.parent) for path in out.glob(f"{SLURM_FOLDER}/*/{Job.FILE_NAME}"))
    return max(filter(None, jobs), key=lambda job: job.time, default=None)


def sweep_status(out: Path) -> SweepStatus | None:
    if not (job := newest_sweep_job(out)):
        return None
    # The queue is read first: a job that ends in between has left its mark by the time that is read.
    queue = read_queue(out)
    if ((out / job.log_prefix).parents[1] / FINISHED).exists():
        return SweepStatus(job.job_id, "finished", f"see {out / 'scaling.csv'}")
    if queue is None:
        return SweepStatus(job.job_id, "unknown", "squeue is missing here, or did not answer")
    queued, logs = queue.get(job.job_id), job_logs(out, job)
    if not (queued and queued.is_active):
        return SweepStatus(job.job_id, *ended_job(None, queued, logs), logs[0] if logs else None)
    if queued.state not in ("RUNNING", "COMPLETING"):
        return SweepStatus(
            job.job_id, "pending", queued.reason if queued.state == "PENDING" else queued.state
        )
    if (record := Scaling.read(out)) and not record.finished:
        return SweepStatus(job.job_id, "running", f"{len(record.points)} of {record.planned} points")
    return SweepStatus(job.job_id, "running", "starting, or drawing its plots")


def wait_for_sweep(out: Path, job_id: str) -> None:
    last_status = None

    def is_active() -> bool:
        nonlocal last_status
        active = job_id in scheduler.active_ids(out)
        if active and (status := sweep_status(out)) != last_status:
            log.info("%s", last_status := status)
        return active

    poll_while(is_active)
