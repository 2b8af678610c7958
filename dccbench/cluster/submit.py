"""Queue a suite's unfinished runs as one job array, followed by a job that writes the tables."""

import logging
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from submitit.core.utils import FailedJobError, FailedSubmissionError

from dccbench.cluster import job, scheduler
from dccbench.cluster.scheduler import SLURM_FOLDER
from dccbench.cluster.script import (
    Executor,
    check_path,
    main_executor,
    submitting_environment,
    tables_executor,
)
from dccbench.cluster.status import RunStatus, read_status, wait_for_jobs
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.folder import LOCK, is_finished, prepare
from dccbench.records.formats import Failure, Job, now
from dccbench.spec.cluster import Profile
from dccbench.spec.presets import FOLDERS, PACKAGE_FOLDER, presets_root
from dccbench.training.task import Task

QueueState = Literal["finished", "in the queue", "training elsewhere", "to queue", "queued"]

_MAIN_JOB_FIX = "Check partition, nodes, gpus_per_node, cpus_per_task and time_minutes against `sinfo`."
_TABLES_JOB_FIX = "The job that writes the tables has no GPU: set tables_partition to one that takes it."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SubmittedRun:
    name: str
    steps: int
    state: QueueState
    job_id: str | None


@dataclass(frozen=True)
class Submitted:
    """A suite's runs as `submit` left them. Only a dry run has a `script`, empty if no run is due."""

    out: Path
    profile: Profile
    runs: tuple[SubmittedRun, ...]
    script: str | None = None

    def wait(self) -> list[RunStatus]:
        """Log progress until the folder's jobs have ended, and return the runs that did not finish."""
        if self.script is not None:
            raise InputError("a dry run queues nothing, so there is nothing to wait for.")
        names, last_line = {run.name for run in self.runs}, ""

        def report(statuses: list[RunStatus]) -> None:
            nonlocal last_line
            own = [status for status in statuses if status.run in names]
            counts = sorted(Counter(status.state for status in own).items())
            percent = 100 * sum(status.step for status in own) // sum(status.steps for status in own)
            line = ", ".join(f"{count} {state}" for state, count in counts) + f"; {percent}% of steps"
            if line != last_line:
                log.info("%s", last_line := line)

        wait_for_jobs(self.out, report)
        return [s for s in read_status(self.out) if s.run in names and s.state != "finished"]


def submit_runs(
    make_tasks: Callable[[], list[Task]], profile: Profile, origin: str, out: Path, *, dry_run: bool
) -> Submitted:
    """`make_tasks` is slow, so SLURM is asked first. Its folders must be under `out.resolve()`."""
    out = out.resolve()
    check_path(out)
    submission = Submission.new(profile, out)
    if not dry_run or scheduler.is_installed():
        submission.check_with_slurm(origin)
    tasks = make_tasks()
    if any(task.options.device == "cuda" for task in tasks) and not profile.gpus_per_node:
        raise InputError(f"{origin}: gpus_per_node is 0, but --device is cuda. Use a profile with GPUs.")
    if not dry_run:
        scheduler.wait_for_ending_jobs(out)
    states = submission.standings(tasks)
    queued = {} if dry_run else submission.queue(tasks)
    runs = []
    for task, state in zip(tasks, states, strict=True):
        now_state: QueueState = "queued" if task.folder.name in queued else state
        record = Job.read(task.folder) if now_state in ("queued", "in the queue") else None
        runs.append(SubmittedRun(task.folder.name, task.spec.steps, now_state, record and record.job_id))
    due = states.count("to queue")
    script = (submission.main_job().script(due) if due else "") if dry_run else None
    return Submitted(out, profile, tuple(runs), script)


@dataclass(frozen=True)
class Submission:
    profile: Profile
    out: Path
    folder: Path

    @classmethod
    def new(cls, profile: Profile, out: Path) -> "Submission":
        return cls(profile, out, out / SLURM_FOLDER / f"{now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")

    def main_job(self) -> Executor:
        return main_executor(self.profile, self.out, self.folder)

    def tables(self, after: list[str]) -> Executor:
        return tables_executor(self.profile, self.out, self.folder, after)

    def check_with_slurm(self, origin: str, *, with_tables: bool = True) -> None:
        """Ask whether the jobs could ever start. sbatch itself accepts some that would wait for good."""
        scheduler.require("sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
        checks = [
            (self.main_job(), _MAIN_JOB_FIX),
            *([(self.tables([]), _TABLES_JOB_FIX)] if with_tables else []),
        ]
        for executor, fix in checks:
            try:
                with submitting_environment(self.profile):
                    # A held job passes the test whatever it asks for.
                    scheduler.call(
                        "sbatch", "--test-only", script=executor.script().replace("#SBATCH --hold\n", "")
                    )
            except InputError as error:
                raise InputError(f"{origin}: {error}. {fix}") from None

        # --test-only lets this one through. A QoS may lift the partition's limit.
        limit = scheduler.time_limit_minutes(self.profile.partition)
        if self.profile.time_minutes > limit and not self.profile.qos:
            raise InputError(
                f"{origin}: time_minutes is over the partition's time limit, {limit:g}. "
                "Lower it: a run that needs longer requeues itself."
            )

    def standings(self, tasks: Sequence[Task]) -> list[QueueState]:
        active = scheduler.active_ids(self.out) if scheduler.is_installed() else []
        return [_standing(task, active) for task in tasks]

    def queue(self, tasks: Sequence[Task]) -> dict[str, str]:
        """Return the job id of each run that was queued. After an error, nothing new stays in the queue."""
        (self.out / SLURM_FOLDER).mkdir(parents=True, exist_ok=True)
        with lock.hold(self.out / SLURM_FOLDER / LOCK, wait=True), submitting_environment(self.profile):
            due = [
                task
                for task, standing in zip(tasks, self.standings(tasks), strict=True)
                if standing == "to queue"
            ]
            if not due:
                return {}
            earlier = scheduler.active_ids(self.out)
            waits_for = [_job_making_weights(task, earlier) for task in due]
            snapshot_code(self.folder / "code")
            try:
                return self._queue(due, waits_for, earlier)
            except BaseException as error:
                with suppress(InputError):
                    if new := sorted(set(scheduler.active_ids(self.out)) - set(earlier)):
                        scheduler.call("scancel", *new)
                if isinstance(error, FailedJobError | FailedSubmissionError):
                    raise InputError(f"sbatch failed: {scheduler.complaint(str(error))}") from None
                raise

    def _queue(self, tasks: list[Task], waits_for: list[str | None], earlier: list[str]) -> dict[str, str]:
        jobs = self.main_job().map_array(job.train, tasks, [self.profile.stage_to] * len(tasks))
        job_ids = [queued.job_id for queued in jobs]
        for job_id, source in zip(job_ids, waits_for, strict=True):
            if source:
                # Not afterok: if the source failed, this job would wait for good. It fails, and says why.
                scheduler.call("scontrol", "update", f"JobId={job_id}", f"Dependency=afterany:{source}")
        arrays = sorted({job_id.partition("_")[0] for job_id in (*earlier, *job_ids)})
        self.tables(arrays).submit(job.tables, self.out)
        for task, job_id in zip(tasks, job_ids, strict=True):
            prepare(task.folder, task.spec)
            Failure.remove(task.folder)
            log_prefix = (self.folder / "logs" / f"{job_id}_").relative_to(self.out)
            Job(job_id=job_id, log_prefix=str(log_prefix)).write(task.folder)
        scheduler.call("scontrol", "release", job_ids[0].partition("_")[0])
        return {task.folder.name: job_id for task, job_id in zip(tasks, job_ids, strict=True)}


def _standing(task: Task, active_ids: list[str]) -> QueueState:
    if is_finished(task.folder):
        return "finished"
    if (queued := Job.read(task.folder)) and queued.job_id in active_ids:
        return "in the queue"
    return "training elsewhere" if lock.is_held(task.folder / LOCK) else "to queue"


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


def snapshot_code(folder: Path) -> None:
    """Copy the package as a wheel lays it out, so that editing the checkout changes no queued job."""
    package = folder / PACKAGE_FOLDER.name
    shutil.copytree(
        PACKAGE_FOLDER,
        package,
        ignore=shutil.ignore_patterns("__pycache__", "_presets", ".*"),
        copy_function=shutil.copyfile,
    )
    patterns = [
        *(f"{name}/*.toml" for name in FOLDERS.values()),
        "results/paper/*.toml",
        "results/costs.json",
    ]
    for path in (path for pattern in patterns for path in presets_root().glob(pattern)):
        copy = package / "_presets" / path.relative_to(presets_root())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
