"""Ask `doctor`'s questions of a compute node, as one short job."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from dccbench.cluster import job, scheduler
from dccbench.cluster.submission import Submission, Work
from dccbench.errors import InputError
from dccbench.records.doctor import CheckResult, Diagnosis
from dccbench.records.formats import Job
from dccbench.records.jobs import Queue, QueuedJob, job_status
from dccbench.spec.cluster import Profile
from dccbench.spec.request import DoctorRequest

JOB_MINUTES = 30
QUEUE_MINUTES = 30


def diagnose_node(request: DoctorRequest, profile: Profile, origin: str) -> Diagnosis:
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
    handle = scheduler.JobHandle(request.out, [folder])
    try:
        handle.wait(partial(_describe, job_id), _patience_s)
        return Diagnosis.read(folder) or _no_answer(request.out, folder)
    except InputError as error:
        return _failed(f"job {job_id}: {error}", "Try again when SLURM is back.")
    finally:
        with suppress(InputError):
            handle.cancel()  # nobody would read a later answer


def _describe(job_id: str, queue: Queue) -> str:
    own = queue[job_id]
    return f"Job {job_id} is {own.state.lower()}" + (f" ({own.reason})" if own.is_kept_waiting else "")


def _patience_s(own: QueuedJob) -> float:
    return 60 * (QUEUE_MINUTES + (0 if own.state == "PENDING" else JOB_MINUTES))


def _no_answer(out: Path, folder: Path) -> Diagnosis:
    record = Job.read(folder)
    assert record
    status = job_status(out, record, scheduler.queued_jobs(out))
    if status.state == "pending":
        return _failed(
            f"job {record.job_id} did not start in {QUEUE_MINUTES} minutes ({status.reason})",
            "Try a partition that is free, with --slurm partition=NAME.",
        )
    # This job never requeues itself, so the usual advice on the time limit does not hold.
    is_late = status.is_active or status.cause == "time_limit"
    cause = "it ran out of time" if is_late else status.reason
    fix = "Check the profile's setup and python, and that the nodes can write to --out."
    if is_late:
        fix = f"Give it {JOB_MINUTES} minutes with --slurm time_minutes={JOB_MINUTES}, or a smaller suite."
    return _failed(
        f"job {record.job_id} gave no answer: {cause}",
        fix + (f" Its log is {status.log}" if status.log else ""),
    )


def _failed(detail: str, fix: str) -> Diagnosis:
    return Diagnosis(findings=(CheckResult(check="job", state="failed", detail=detail, fix=fix),))
