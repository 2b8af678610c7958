"""Turn the runs that are neither finished nor queued into jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from dccbench.cluster import job, scheduler
from dccbench.cluster.staging import Staging
from dccbench.cluster.submission import Work
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.folder import LOCK, prepare, read_run
from dccbench.records.formats import Failure, Job
from dccbench.records.jobs import Queue
from dccbench.records.status import run_status
from dccbench.spec.cluster import Profile
from dccbench.study.stages import Stages
from dccbench.training.task import Task


@dataclass(frozen=True)
class SubmittedRun:
    name: str
    steps: int
    # "to queue" is a dry run's "queued". "in the queue" means that an earlier submission put it there.
    state: Literal["finished", "in the queue", "training elsewhere", "to queue", "queued"]
    job_id: str | None = None
    is_trial: bool = False


def as_found(task: Task, active: Queue) -> SubmittedRun:
    found = partial(SubmittedRun, task.folder.name, task.spec.steps, is_trial=task.spec.is_trial)
    status = run_status(run, active) if (run := read_run(task.folder)) else None
    if status and status.state == "finished":
        return found("finished")
    if status and status.is_active and status.job_id in active:
        return found("in the queue", status.job_id)
    return found("training elsewhere" if status and status.state == "running" else "to queue")


def as_queued(run: SubmittedRun, stages: Stages) -> SubmittedRun:
    queued = Job.read(stages.tasks[run.name].folder) if run.state == "to queue" else None
    return replace(run, state="queued", job_id=queued.job_id) if queued else run


def works_for(runs: Sequence[SubmittedRun], stages: Stages, profile: Profile, active: Queue) -> list[Work]:
    due = [stages.tasks[run.name] for run in runs if run.state == "to queue"]
    size, staging = profile.runs_per_job, Staging(profile.stage_to, _data_key(stages))
    if size > 1:
        due = [_with_its_own_cores(task, profile) for task in due]
    return [_work(due[start : start + size], staging, active) for start in range(0, len(due), size)]


def _data_key(stages: Stages) -> str:
    """Trials and final runs share a copy. A slice of the training split adds no file to the final runs'."""
    specs = (task.spec.data for task in stages.tasks.values())
    return "".join(sorted({data.fingerprint for data in specs if data.validation in (None, "own")}))


def _with_its_own_cores(task: Task, profile: Profile) -> Task:
    """As many threads as in a job of its own, and so the same bits."""
    threads = task.options.threads or (profile.cpus_per_task if task.options.device == "cpu" else None)
    return task.model_copy(update={"options": task.options.model_copy(update={"threads": threads})})


def _work(tasks: Sequence[Task], staging: Staging, active: Queue) -> Work:
    def on_queued() -> None:
        for task in tasks:
            prepare(task.folder, task.spec)
            if ended := Job.read(task.folder):
                lock.expire(task.folder / LOCK, ended.job_id)
                Job.remove(task.folder)  # first, or that job might take the run up again
            Failure.remove(task.folder)

    after = sorted({job_id for task in tasks if (job_id := _job_making_weights(task, active))})
    return Work(partial(job.train, tasks, staging), [task.folder for task in tasks], on_queued, after)


def _job_making_weights(task: Task, active: Queue) -> str | None:
    if task.init_weights is None or task.init_weights.is_file():
        return None
    source = task.init_weights.parent
    queued = Job.read(source)
    if not queued or queued.job_id not in (*active, *scheduler.active_jobs(source.parents[1])):
        raise InputError(
            f"{source}: neither finished nor queued, so there are no weights to start from. Submit it first."
        )
    return queued.job_id
