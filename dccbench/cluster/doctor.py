"""Ask `doctor`'s questions of a compute node, as one short job."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from dccbench.cluster import job, scheduler
from dccbench.cluster.status import job_status
from dccbench.cluster.submission import Submission, Work
from dccbench.doctor.request import Request
from dccbench.errors import InputError
from dccbench.records.doctor import Diagnosis, Finding
from dccbench.records.formats import Job
from dccbench.spec.cluster import Profile

JOB_MINUTES = 30
QUEUE_MINUTES = 30


def diagnose_node(request: Request, profile: Profile, origin: str) -> Diagnosis:
    short = {
        "time_minutes": min(profile.time_minutes, JOB_MINUTES),
        "warning_seconds": None,
        "runs_per_job": 1,
    }
    submission = Submission(profile.model_copy(update=short), origin, request.out)
    submission.check(dry_run=False)
    # Not the submission's own folder, where a job's record means a sweep.
    folder = submission.folder / "doctor"
    call = partial(job.doctor, replace(request, device=profile.device, job_ranks=profile.ranks), folder)
    with submission.sole_submitter() as active:
        (job_id,) = submission.queue([Work(call, [folder], on_queued=folder.mkdir)], active)
    try:
        _wait(request.out, job_id)
        return Diagnosis.read(folder) or _no_answer(request.out, folder)
    except InputError as error:
        return _failed(f"job {job_id}: {error}", "Try again when SLURM is back.")
    finally:
        # Nobody would read a later answer.
        with suppress(InputError):
            if job_id in scheduler.active_ids(request.out):
                scheduler.call("scancel", job_id, cluster=submission.profile.cluster)


def _wait(out: Path, job_id: str) -> None:
    started = time.monotonic()

    def describe(queue: scheduler.Queue) -> str:
        own = queue[job_id]
        return f"Job {job_id} is {own.state.lower()}" + (f" ({own.reason})" if own.is_kept_waiting else "")

    def is_worth_waiting_for(queue: scheduler.Queue) -> bool:
        if not (own := queue.get(job_id)) or not own.is_active:
            return False
        minutes = QUEUE_MINUTES + (0 if own.state == "PENDING" else JOB_MINUTES)
        return time.monotonic() - started < 60 * minutes

    scheduler.wait_for_jobs(out, describe, is_worth_waiting_for)


def _no_answer(out: Path, folder: Path) -> Diagnosis:
    record = Job.read(folder)
    assert record
    queue = scheduler.queued_jobs(out)
    status = job_status(out, record, queue)
    if status.state == "pending":
        return _failed(
            f"job {record.job_id} did not start in {QUEUE_MINUTES} minutes ({status.reason})",
            "Try a partition that is free, with --slurm partition=NAME.",
        )
    # This job never requeues itself, so the usual advice on the time limit does not hold.
    is_late = status.is_active or "time limit" in (status.reason or "")
    cause = "it ran out of time" if is_late else status.reason
    fix = "Check the profile's setup and python, and that the nodes can write to --out."
    if is_late:
        fix = f"Give it {JOB_MINUTES} minutes with --slurm time_minutes={JOB_MINUTES}, or a smaller suite."
    return _failed(
        f"job {record.job_id} gave no answer: {cause}",
        fix + (f" Its log is {status.log}" if status.log else ""),
    )


def _failed(detail: str, fix: str) -> Diagnosis:
    return Diagnosis(findings=(Finding(check="job", state="failed", detail=detail, fix=fix),))
