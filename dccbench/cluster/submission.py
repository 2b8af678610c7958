"""The one way into the queue, for every kind of job."""

import logging
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from submitit.core.utils import FailedJobError, FailedSubmissionError

from dccbench.cluster import job, scheduler
from dccbench.cluster.environment import cleaned_for_submitit, completed_by_shell
from dccbench.cluster.scheduler import SLURM_FOLDER, Site
from dccbench.cluster.script import Executor, check_path, main_executor, tables_executor
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.folder import LOCK
from dccbench.records.formats import Job, now
from dccbench.records.jobs import Queue
from dccbench.records.published import published_files
from dccbench.spec.cluster import Profile
from dccbench.spec.options import DeviceType
from dccbench.spec.presets import FOLDERS, PACKAGE_FOLDER, presets_root

_MAIN_JOB_FIX = "Check partition, nodes, gpus_per_node, cpus_per_task and time_minutes against `sinfo`."
_TOO_MANY_FIX = "If that is a limit on submitted jobs, submit fewer at a time, with --seeds or --models."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    """One job. `call` is pickled, and runs on every rank. Each of the `folders` gets the job's record."""

    call: Callable[[], None]
    folders: Sequence[Path]
    # Runs here, once SLURM has taken the job and before it can start.
    on_queued: Callable[[], None] = lambda: None
    after_jobs: Sequence[str] = ()


class Submission:
    """Jobs that share a profile, and a folder for their code, scripts and logs.

    Call `check`, then either `rehearse` or, as the `sole_submitter`, `queue`.
    """

    def __init__(self, profile: Profile, origin: str, out: Path, *, with_tables: bool = False) -> None:
        check_path(out)
        self.profile, self.origin, self.out = completed_by_shell(profile), origin, out
        if "," in self.profile.cluster or self.profile.cluster == "all":
            raise InputError(
                f"{origin}: clusters is {self.profile.cluster!r}. A folder's jobs share one: name it."
            )
        self.folder = out / SLURM_FOLDER / f"{now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        self.tables_job_id: str | None = None
        self._with_tables = with_tables
        self._has_answered = False
        self._main = main_executor(self.profile, out, self.folder)
        self._call = partial(scheduler.call, cluster=self.profile.cluster)

    def check(self, *, dry_run: bool, device: DeviceType | None = None) -> Queue:
        """Ask whether one job could ever start, and return the folder's jobs."""
        if device == "cuda" and not self.profile.gpus_per_node:
            raise InputError(
                f"{self.origin}: gpus_per_node is 0, but --device is cuda. Use a profile with GPUs."
            )
        if dry_run and not scheduler.is_installed():
            return Queue()
        scheduler.require("sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
        try:
            # First, because this question can fail only for want of a controller.
            active = scheduler.active_jobs(self.out, self.profile.cluster)
        except InputError as error:
            if not dry_run:
                raise InputError(f"SLURM cannot be reached, so nothing was queued. {error}") from None
            log.warning("SLURM cannot be reached, so the request is unchecked. %s", error)
            return Queue()
        self._has_answered = True
        # The limit on submitted jobs matters only once it is known that some are due.
        if (refusal := self._refusal(self._main)) and "MaxSubmit" not in refusal:
            raise InputError(f"{self.origin}: {refusal}. {_MAIN_JOB_FIX}")
        # --test-only lets this one through. A QoS may lift the partition's limit.
        limit = scheduler.time_limit_minutes(self.profile.partition, self.profile.cluster)
        if self.profile.time_minutes > limit and not self.profile.qos:
            raise InputError(
                f"{self.origin}: time_minutes is over the partition's time limit, {limit:g}. "
                "Lower it: a run that needs longer requeues itself."
            )
        return active

    def check_later(self, count: int) -> None:
        """Refuse now what a later stage could never queue. The limit on submitted jobs may pass by then."""
        if (
            self._has_answered
            and (refusal := self._refusal(self._main, count))
            and "MaxSubmit" not in refusal
        ):
            raise InputError(
                f"SLURM refuses the {count} job(s) of the final runs: {refusal}. {_TOO_MANY_FIX}"
            )

    def rehearse(self, count: int, *, has_next_stage: bool = False) -> str:
        """Return the script for this many jobs, after asking SLURM about all of them if it answers."""
        if count and self._has_answered:
            self._check_count(count)
            if self._with_tables:
                self._last_job([], has_next_stage)
        return self._main.script(count) if count else ""

    @contextmanager
    def sole_submitter(self) -> Iterator[Queue]:
        """Yield the folder's jobs. Decide what is due, and `queue` it, inside this block."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with lock.hold(self.folder.parent / LOCK, wait=True):
            self._check_same_cluster()
            Site(cluster=self.profile.cluster).write(self.folder.parent)
            yield scheduler.settled_jobs(self.out)

    def queue(
        self,
        works: Sequence[Work],
        earlier: Queue,
        *,
        then: Work | None = None,
        confirm: Callable[[], None] = lambda: None,
    ) -> list[str]:
        """Return the ids of the `works`. After an error, only the `earlier` jobs stay in the queue.

        `then` takes the place of the tables job. `confirm` runs once SLURM has every job, and may raise.
        """
        if not works and not then:
            return []
        if works:
            self._check_count(len(works))
        snapshot_code(self.folder / "code")
        try:
            job_ids = _sbatch(self._main, [work.call for work in works]) if works else []
            if self._with_tables:
                self._queue_last_job(job_ids, earlier, then)
            confirm()
            self._release(works, job_ids)
        except BaseException:
            with suppress(InputError):
                if new := sorted(set(scheduler.active_jobs(self.out)) - set(earlier)):
                    self._call("scancel", *new)
            raise
        return job_ids

    def _queue_last_job(self, job_ids: Sequence[str], earlier: Queue, then: Work | None) -> None:
        # Not an earlier tables job, which may never start.
        of_runs = {queued.job_id for folder in self.out.glob("runs/*/") if (queued := Job.read(folder))}
        after = (*job_ids, *(then.after_jobs if then else of_runs.intersection(earlier)))
        if not (executor := self._last_job(sorted({each.partition("_")[0] for each in after}), bool(then))):
            return
        try:
            (job_id,) = _sbatch(executor, [then.call if then else partial(job.tables, self.out)])
        except InputError as error:
            self._warn_of_no_last_job(str(error), bool(then))
            return
        if then:
            self._record(then, job_id)
        else:
            self.tables_job_id = job_id

    def _release(self, works: Sequence[Work], job_ids: Sequence[str]) -> None:
        for work, job_id in zip(works, job_ids, strict=True):
            if after := ":".join(work.after_jobs):
                # Not afterok: if that job failed, this one would wait for good. It fails, and says why.
                self._call("scontrol", "update", f"JobId={job_id}", f"Dependency=afterany:{after}")
            self._record(work, job_id)
        if job_ids:
            self._call("scontrol", "release", job_ids[0].partition("_")[0])

    def _record(self, work: Work, job_id: str) -> None:
        work.on_queued()
        log_prefix = (self.folder / "logs" / f"{job_id}_").relative_to(self.out)
        for folder in work.folders:
            Job(job_id=job_id, log_prefix=str(log_prefix), is_shared=len(work.folders) > 1).write(folder)

    def _refusal(self, executor: Executor, count: int = 1) -> str | None:
        """sbatch itself accepts some jobs that would wait for good, and a held job passes any test."""
        try:
            self._call("sbatch", "--test-only", script=executor.script(count).replace("#SBATCH --hold\n", ""))
        except InputError as error:
            return str(error)
        return None

    def _check_count(self, count: int) -> None:
        if refusal := self._refusal(self._main, count):
            raise InputError(f"SLURM refuses {count} more job(s): {refusal}. {_TOO_MANY_FIX}")

    def _check_same_cluster(self) -> None:
        if (last := scheduler.cluster_of(self.out)) == self.profile.cluster:
            return
        try:
            active = scheduler.active_jobs(self.out)
        except InputError as error:
            record = self.folder.parent / Site.FILE_NAME
            raise InputError(
                f"{error}. If the folder has no jobs on its last cluster, delete {record}."
            ) from None
        if active:
            where = f"the cluster {last}" if last else "the local cluster"
            raise InputError(f"{self.out} has jobs on {where}. Submit there, or cancel them first.")

    def _last_job(self, after: Sequence[str], is_next_stage: bool) -> Executor | None:
        """The runs' QoS is the second choice: it often demands a GPU, but some sites have no default."""
        executor = partial(tables_executor, self.profile, self.out, self.folder)
        for qos in dict.fromkeys(("", self.profile.qos)):
            if not (refusal := self._refusal(executor(qos, []))):
                return executor(qos, after)
        self._warn_of_no_last_job(str(refusal), is_next_stage)
        return None

    def _warn_of_no_last_job(self, refusal: str, is_next_stage: bool) -> None:
        work, fix = (
            "write the tables",
            f"Run `dccbench tables {shlex.quote(str(self.out))}` when the runs end",
        )
        if is_next_stage:
            work, fix = "queue the final runs", "Use --wait, submit again when the trials end"
        log.warning(
            "No job will %s (%s). %s, "
            "or set tables_partition or [tables_sbatch] to what takes a job with no GPU.",
            *(work, refusal, fix),
        )


def _sbatch(executor: Executor, calls: Sequence[Callable[[], None]]) -> list[str]:
    try:
        with cleaned_for_submitit():
            return [queued.job_id for queued in executor.submit_array(calls)]
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(f"sbatch failed: {scheduler.complaint(str(error))}") from None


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
    for path in (
        *(path for pattern in patterns for path in presets_root().glob(pattern)),
        *published_files(),
    ):
        copy = package / "_presets" / path.relative_to(presets_root())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
