"""Queue a suite's unfinished runs as one job array, followed by a job that writes the tables."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from dccbench.cluster import job, scheduler
from dccbench.cluster.status import read_status
from dccbench.cluster.submission import Submission, Work
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.folder import LOCK, is_finished, prepare
from dccbench.records.formats import Failure, Job
from dccbench.spec.cluster import Profile
from dccbench.spec.options import DeviceType
from dccbench.study.status import RunStatus
from dccbench.training.task import Task


@dataclass(frozen=True)
class SubmittedRun:
    name: str
    steps: int
    # "to queue" is a dry run's "queued". "in the queue" means that an earlier submission put it there.
    state: Literal["finished", "in the queue", "training elsewhere", "to queue", "queued"]
    job_id: str | None = None


@dataclass(frozen=True)
class Submitted:
    """A suite's runs as `submit` left them. Only a dry run has a `script`, empty if no run is due."""

    out: Path
    profile: Profile
    runs: tuple[SubmittedRun, ...]
    script: str | None = None
    # None if no run was queued, or if SLURM would not take that job.
    tables_job_id: str | None = None

    def wait(self) -> list[RunStatus]:
        """Log progress until the jobs have ended, and return the runs that did not finish."""
        if self.script is not None:
            raise InputError("a dry run queues nothing, so there is nothing to wait for.")
        own = {run.job_id for run in self.runs}
        # SLURM accepts a tables job that a QoS will never let start.
        scheduler.wait_for_jobs(
            self.out, self._progress, lambda job_id, queued: job_id in own or not queued.is_kept_waiting
        )
        return [status for status in self._statuses() if status.state != "finished"]

    def _statuses(self, queue: scheduler.Queue | None = None) -> list[RunStatus]:
        names = {run.name for run in self.runs}
        return [status for status in read_status(self.out, queue) if status.run in names]

    def _progress(self, queue: scheduler.Queue) -> str:
        statuses = self._statuses(queue)
        counts = sorted(Counter(status.state for status in statuses).items())
        percent = 100 * sum(status.step for status in statuses) // sum(run.steps for run in self.runs)
        return ", ".join(f"{count} {state}" for state, count in counts) + f"; {percent}% of steps"


def submit_runs(
    make_tasks: Callable[[], list[Task]],
    profile: Profile,
    origin: str,
    out: Path,
    *,
    dry_run: bool,
    device: DeviceType | None = None,
) -> Submitted:
    """`make_tasks` is slow, so SLURM is asked first. Its folders must be under `out.resolve()`."""
    out = out.resolve()
    submission = Submission(profile, origin, out, with_tables=True)
    active = submission.check(dry_run=dry_run, device=device)
    tasks = make_tasks()
    if dry_run:
        runs = [_as_found(task, active) for task in tasks]
        return Submitted(
            out, profile, tuple(runs), submission.rehearse(sum(run.state == "to queue" for run in runs))
        )
    with submission.sole_submitter() as active:
        runs = [_as_found(task, active) for task in tasks]
        due = [index for index, run in enumerate(runs) if run.state == "to queue"]
        job_ids = submission.queue([_work(tasks[index], profile, active) for index in due], active)
    for index, job_id in zip(due, job_ids, strict=True):
        runs[index] = replace(runs[index], state="queued", job_id=job_id)
    return Submitted(out, profile, tuple(runs), tables_job_id=submission.tables_job_id)


def _as_found(task: Task, active_ids: list[str]) -> SubmittedRun:
    run = partial(SubmittedRun, task.folder.name, task.spec.steps)
    if is_finished(task.folder):
        return run("finished")
    if (queued := Job.read(task.folder)) and queued.job_id in active_ids:
        return run("in the queue", queued.job_id)
    is_held = lock.is_held(task.folder / LOCK, ended_job=queued.job_id if queued else None)
    return run("training elsewhere" if is_held else "to queue")


def _work(task: Task, profile: Profile, active_ids: list[str]) -> Work:
    def on_queued() -> None:
        prepare(task.folder, task.spec)
        Failure.remove(task.folder)
        if ended := Job.read(task.folder):
            lock.expire(task.folder / LOCK, ended.job_id)

    call = partial(job.train, task, profile.stage_to)
    return Work(call, task.folder, on_queued, after_job=_job_making_weights(task, active_ids))


def _job_making_weights(task: Task, active_ids: list[str]) -> str | None:
    if task.init_weights is None or task.init_weights.is_file():
        return None
    source = task.init_weights.parent
    queued = Job.read(source)
    if not queued or queued.job_id not in (*active_ids, *scheduler.active_ids(source.parents[1])):
        raise InputError(
            f"{source}: neither finished nor queued, so there are no weights to start from. Submit it first."
        )
    return queued.job_id
