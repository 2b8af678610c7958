"""Go on from a search's trials to its final runs, in a job that waits for the trials."""

import logging
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path

import submitit

from dccbench.cluster import job, scheduler
from dccbench.cluster.runs import SubmittedRun, as_found, works_for
from dccbench.cluster.status import CANCELLED, SEARCHES, read_status
from dccbench.cluster.submission import Submission, Work
from dccbench.errors import InputError
from dccbench.records.formats import Failure, Job
from dccbench.records.jobs import Queue, job_status
from dccbench.spec.cluster import Profile
from dccbench.spec.files import digest
from dccbench.study.stages import Stages
from dccbench.training.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NextStage:
    """The final runs that wait for a choice. It is plain data, so a job can be handed it."""

    stages: Stages
    profile: Profile
    origin: str
    # The profile's setup lines may hold relative paths.
    working_folder: Path
    # By name, with the job that each had last. One that has had another since is left alone, so none loops.
    runs: dict[str, Job | None]

    @classmethod
    def of(cls, stages: Stages, profile: Profile, origin: str) -> "NextStage | None":
        settings = (each for arm, choice in stages.choices() if choice.is_waiting for each in arm.settings)
        names = [name for setting in settings for name in setting.runs.values()]
        runs = {name: Job.read(stages.tasks[name].folder) for name in names}
        return cls(stages, profile, origin, Path.cwd(), runs) if runs else None

    @property
    def count(self) -> int:
        """How many of the runs will be chosen, unless all of an arm's trials diverge."""
        return len(self.runs) // len(self.stages.studies[0].arms[0].settings)

    @property
    def folder(self) -> Path:
        """Launches of one study with other models or seeds each go on by themselves."""
        stages = self.stages
        return stages.out / SEARCHES / f"{stages.studies[0].name}-{digest(sorted(stages.tasks))[:10]}"

    def work(self, found: Sequence[SubmittedRun], active: Queue) -> Work | None:
        """Return the job to queue, unless one waits for these trials already, or none of them is a job."""
        trials = [run for run in found if run.is_trial and run.state != "finished"]
        states = {run.state for run in trials}
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / CANCELLED).unlink(missing_ok=True)
        if states == {"training elsewhere"} or (self.job_id in active and "to queue" not in states):
            return None
        for record in (Job, Failure):
            record.remove(self.folder)
        return Work(self.as_a_job, [self.folder], after_jobs=[run.job_id for run in trials if run.job_id])

    @property
    def job_id(self) -> str | None:
        record = Job.read(self.folder)
        return record.job_id if record else None

    def as_a_job(self) -> None:
        job.log_to_stderr(logging.INFO)
        # Leaving by an exception takes back what was half queued, and frees the lock.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        self.stages.log_choices()
        try:
            queued = self._queue(self._check_still_running)
        except (InputError, OSError) as error:
            cause = f"a compute node could not submit ({str(error).partition('. ')[0]})"
            log.error("The final runs are not queued: %s. Submit again from a login node.", cause)
            with suppress(OSError):
                Failure(cause=cause).write(self.folder)
            job.tables(self.stages.out)
            raise SystemExit(1) from None
        if not queued:
            job.tables(self.stages.out)

    def from_here(self) -> bool:
        """Once the trials have ended, do what the job could not. Return whether any run was queued."""
        out, record = self.stages.out, Job.read(self.folder)
        if record and job_status(out, record, scheduler.queued_jobs(out)).state == "cancelled":
            return False
        return self._queue(lambda: None)

    def _queue(self, confirm: Callable[[], None]) -> bool:
        if not self._due():
            return False
        submission = Submission(self.profile, self.origin, self.stages.out, with_tables=True)
        submission.check(dry_run=False)
        start = self.working_folder if self.working_folder.is_dir() else self.stages.out
        with chdir(start), submission.sole_submitter() as active:
            if self._was_cancelled():
                (self.folder / CANCELLED).touch()
                log.info("The search was cancelled, so its final runs wait until it is submitted again.")
                return False
            found = [as_found(task, active) for task in self._due()]
            job_ids = submission.queue(
                works_for(found, self.stages, self.profile, active), active, confirm=confirm
            )
        if job_ids:
            log.info("Queued the final runs as job %s.", job_ids[0].partition("_")[0])
        return bool(job_ids)

    def _due(self) -> list[Task]:
        later = (task for task in self.stages.finals() if task.folder.name in self.runs)
        return [task for task in later if Job.read(task.folder) == self.runs[task.folder.name]]

    def _was_cancelled(self) -> bool:
        """`scancel` may have been given the trials' ids alone."""
        out, trials = self.stages.out, {task.folder.name for task in self.stages.trials}
        return (self.folder / CANCELLED).exists() or any(
            status.run in trials and status.state == "cancelled" for status in read_status(out).runs
        )

    def _check_still_running(self) -> None:
        """A cancellation before now shows here. A later one finds the new jobs too, by their name."""
        own = scheduler.queued_jobs(self.stages.out).get(submitit.JobEnvironment().job_id)
        if not own or own.state != "RUNNING":
            raise SystemExit(1)
