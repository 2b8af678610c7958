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
from dccbench.spec.cluster import Profile
from dccbench.spec.options import DeviceType
from dccbench.spec.presets import FOLDERS, PACKAGE_FOLDER, presets_root

_MAIN_JOB_FIX = "Check partition, nodes, gpus_per_node, cpus_per_task and time_minutes against `sinfo`."
_TOO_MANY_FIX = "If that is a limit on submitted jobs, submit fewer at a time, with --seeds or --models."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    """One job. `call` is pickled, and runs on every rank. `folder` gets the job's record."""

    call: Callable[[], None]
    folder: Path
    # Runs here, once SLURM has taken the job and before it can start.
    on_queued: Callable[[], None] = lambda: None
    after_job: str | None = None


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

    def check(self, *, dry_run: bool, device: DeviceType | None = None) -> list[str]:
        """Ask whether one job could ever start, and return the ids of the folder's jobs."""
        if device == "cuda" and not self.profile.gpus_per_node:
            raise InputError(
                f"{self.origin}: gpus_per_node is 0, but --device is cuda. Use a profile with GPUs."
            )
        if dry_run and not scheduler.is_installed():
            return []
        scheduler.require("sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
        try:
            # First, because this question can fail only for want of a controller.
            active = scheduler.active_ids(self.out, self.profile.cluster)
        except InputError as error:
            if not dry_run:
                raise InputError(f"SLURM cannot be reached, so nothing was queued. {error}") from None
            log.warning("SLURM cannot be reached, so the request is unchecked. %s", error)
            return []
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

    def rehearse(self, count: int) -> str:
        """Return the script for this many jobs, after asking SLURM about all of them if it answers."""
        if count and self._has_answered:
            self._check_count(count)
            if self._with_tables:
                self._tables_job([])
        return self._main.script(count) if count else ""

    @contextmanager
    def sole_submitter(self) -> Iterator[list[str]]:
        """Yield the ids of the folder's jobs. Decide what is due, and `queue` it, inside this block."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with lock.hold(self.folder.parent / LOCK, wait=True):
            self._check_same_cluster()
            Site(cluster=self.profile.cluster).write(self.folder.parent)
            yield scheduler.settled_ids(self.out)

    def queue(self, works: Sequence[Work], earlier: Sequence[str]) -> list[str]:
        """Return the new jobs' ids. After an error, only the `earlier` jobs stay in the queue."""
        if not works:
            return []
        self._check_count(len(works))
        snapshot_code(self.folder / "code")
        try:
            return self._queue(works, earlier)
        except BaseException:
            with suppress(InputError):
                if new := sorted(set(scheduler.active_ids(self.out)) - set(earlier)):
                    self._call("scancel", *new)
            raise

    def _queue(self, works: Sequence[Work], earlier: Sequence[str]) -> list[str]:
        job_ids = _sbatch(self._main, [work.call for work in works])
        # Not an earlier tables job, which may never start.
        of_runs = {queued.job_id for folder in self.out.glob("runs/*/") if (queued := Job.read(folder))}
        arrays = sorted({job_id.partition("_")[0] for job_id in (*of_runs.intersection(earlier), *job_ids)})
        if self._with_tables and (tables := self._tables_job(arrays)):
            try:
                (self.tables_job_id,) = _sbatch(tables, [partial(job.tables, self.out)])
            except InputError as error:
                self._warn_of_no_tables(str(error))
        for work, job_id in zip(works, job_ids, strict=True):
            if work.after_job:
                # Not afterok: if that job failed, this one would wait for good. It fails, and says why.
                self._call("scontrol", "update", f"JobId={job_id}", f"Dependency=afterany:{work.after_job}")
            work.on_queued()
            log_prefix = (self.folder / "logs" / f"{job_id}_").relative_to(self.out)
            Job(job_id=job_id, log_prefix=str(log_prefix)).write(work.folder)
        self._call("scontrol", "release", job_ids[0].partition("_")[0])
        return job_ids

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
            active = scheduler.active_ids(self.out)
        except InputError as error:
            record = self.folder.parent / Site.FILE_NAME
            raise InputError(
                f"{error}. If the folder has no jobs on its last cluster, delete {record}."
            ) from None
        if active:
            where = f"the cluster {last}" if last else "the local cluster"
            raise InputError(f"{self.out} has jobs on {where}. Submit there, or cancel them first.")

    def _tables_job(self, after: Sequence[str]) -> Executor | None:
        """The runs' QoS is the second choice: it often demands a GPU, but some sites have no default."""
        executor = partial(tables_executor, self.profile, self.out, self.folder)
        for qos in dict.fromkeys(("", self.profile.qos)):
            if not (refusal := self._refusal(executor(qos, []))):
                return executor(qos, after)
        self._warn_of_no_tables(str(refusal))
        return None

    def _warn_of_no_tables(self, refusal: str) -> None:
        log.warning(
            "No job will write the tables (%s). Run `dccbench tables %s` when the runs end, "
            "or set tables_partition or [tables_sbatch] to what takes a job with no GPU.",
            refusal,
            shlex.quote(str(self.out)),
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
    for path in (path for pattern in patterns for path in presets_root().glob(pattern)):
        copy = package / "_presets" / path.relative_to(presets_root())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
