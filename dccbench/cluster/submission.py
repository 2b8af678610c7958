"""The one way into the queue, for every kind of job."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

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
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.folder import LOCK
from dccbench.records.formats import Job, now
from dccbench.spec.cluster import Profile
from dccbench.spec.options import DeviceType
from dccbench.spec.presets import FOLDERS, PACKAGE_FOLDER, presets_root

_MAIN_JOB_FIX = "Check partition, nodes, gpus_per_node, cpus_per_task and time_minutes against `sinfo`."
_TABLES_JOB_FIX = "The job that writes the tables has no GPU: set tables_partition to one that takes it."


@dataclass(frozen=True)
class Work:
    """One job. `call` is pickled, and runs on every rank. `folder` gets the job's record."""

    call: Callable[[], None]
    folder: Path
    # Runs here, once SLURM has taken the job and before it can start.
    on_queued: Callable[[], None] = lambda: None
    after_job: str | None = None


class Submission:
    """Jobs that share a profile, and a folder for their code, scripts and logs."""

    def __init__(self, profile: Profile, origin: str, out: Path, *, with_tables: bool = False) -> None:
        check_path(out)
        self.profile, self.origin, self.out, self.with_tables = profile, origin, out, with_tables
        self.folder = out / SLURM_FOLDER / f"{now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        self._main = main_executor(profile, out, self.folder)

    def script(self, count: int) -> str:
        return self._main.script(count) if count else ""

    def check_device(self, device: DeviceType | None) -> None:
        if device == "cuda" and not self.profile.gpus_per_node:
            raise InputError(
                f"{self.origin}: gpus_per_node is 0, but --device is cuda. Use a profile with GPUs."
            )

    def check(self, *, dry_run: bool) -> None:
        """Ask whether the jobs could ever start. sbatch itself accepts some that would wait for good."""
        if dry_run and not scheduler.is_installed():
            return
        scheduler.require("sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
        self._test(self._main, _MAIN_JOB_FIX)
        if self.with_tables:
            self._test(tables_executor(self.profile, self.out, self.folder, []), _TABLES_JOB_FIX)
        # --test-only lets this one through. A QoS may lift the partition's limit.
        limit = scheduler.time_limit_minutes(self.profile.partition)
        if self.profile.time_minutes > limit and not self.profile.qos:
            raise InputError(
                f"{self.origin}: time_minutes is over the partition's time limit, {limit:g}. "
                "Lower it: a run that needs longer requeues itself."
            )

    def _test(self, executor: Executor, fix: str) -> None:
        # A held job passes the test whatever it asks for.
        script = executor.script().replace("#SBATCH --hold\n", "")
        try:
            with submitting_environment(self.profile):
                scheduler.call("sbatch", "--test-only", script=script)
        except InputError as error:
            raise InputError(f"{self.origin}: {error}. {fix}") from None

    @contextmanager
    def sole_submitter(self) -> Iterator[list[str]]:
        """Yield the ids of the folder's jobs. Decide what is due, and `queue` it, inside this block."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with lock.hold(self.folder.parent / LOCK, wait=True):
            scheduler.wait_for_ending_jobs(self.out)
            yield scheduler.active_ids(self.out)

    def queue(self, works: Sequence[Work], earlier: Sequence[str]) -> list[str]:
        """Return the new jobs' ids. After an error, only the `earlier` jobs stay in the queue."""
        if not works:
            return []
        snapshot_code(self.folder / "code")
        try:
            with submitting_environment(self.profile):
                return self._queue(works, earlier)
        except BaseException as error:
            with suppress(InputError):
                if new := sorted(set(scheduler.active_ids(self.out)) - set(earlier)):
                    scheduler.call("scancel", *new)
            if isinstance(error, FailedJobError | FailedSubmissionError):
                raise InputError(f"sbatch failed: {scheduler.complaint(str(error))}") from None
            raise

    def _queue(self, works: Sequence[Work], earlier: Sequence[str]) -> list[str]:
        job_ids = [queued.job_id for queued in self._main.submit_array([work.call for work in works])]
        if self.with_tables:
            arrays = sorted({job_id.partition("_")[0] for job_id in (*earlier, *job_ids)})
            tables_executor(self.profile, self.out, self.folder, arrays).submit(partial(job.tables, self.out))
        for work, job_id in zip(works, job_ids, strict=True):
            if work.after_job:
                # Not afterok: if that job failed, this one would wait for good. It fails, and says why.
                scheduler.call(
                    "scontrol", "update", f"JobId={job_id}", f"Dependency=afterany:{work.after_job}"
                )
            work.on_queued()
            log_prefix = (self.folder / "logs" / f"{job_id}_").relative_to(self.out)
            Job(job_id=job_id, log_prefix=str(log_prefix)).write(work.folder)
        scheduler.call("scontrol", "release", job_ids[0].partition("_")[0])
        return job_ids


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
