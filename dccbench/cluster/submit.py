"""Queue the runs that are due as one job array. A last job writes the tables, or goes on with a search."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dccbench.cluster.runs import SubmittedRun, as_found, as_queued, works_for
from dccbench.cluster.scheduler import JobHandle
from dccbench.cluster.search import NextStage
from dccbench.cluster.status import read_status
from dccbench.cluster.submission import Submission
from dccbench.errors import InputError
from dccbench.records.jobs import Queue
from dccbench.records.status import RunStatus
from dccbench.spec.cluster import Profile
from dccbench.spec.options import DeviceType
from dccbench.study.stages import Stages

if TYPE_CHECKING:
    from dccbench.report.results import Results


@dataclass(frozen=True)
class Submitted:
    """A suite's runs as `submit` left them. Only a dry run has a `script`, empty if no run is due."""

    out: Path
    profile: Profile
    runs: tuple[SubmittedRun, ...]
    _stages: Stages = field(repr=False)
    _next: NextStage | None = field(repr=False)
    script: str | None = None
    # None if no run was queued, or if SLURM would not take that job.
    tables_job_id: str | None = None
    # The job that queues a search's final runs.
    next_job_id: str | None = None

    @property
    def later_runs(self) -> int:
        """How many final runs wait for a search's choices, and so are not among `runs`."""
        return self._next.count if self._next else 0

    def wait(self) -> list[RunStatus]:
        """Log progress until the jobs of every stage have ended, and return the runs that did not finish."""
        if self.script is not None:
            raise InputError("a dry run queues nothing, so there is nothing to wait for.")
        jobs = JobHandle(self.out, [task.folder for task in self._stages.tasks.values()], has_followers=True)
        jobs.wait(self._progress)
        if self._next and self._next.from_here():
            jobs.wait(self._progress)
        self._stages.log_choices()
        return [status for status in self._statuses() if status.state != "finished"]

    def results(self) -> "Results":
        """Return those of this submission's runs, as they stand now."""
        from dccbench.report.results import Results

        names = {task.folder.name for task in self._stages.due()}
        return Results([self.out], names, study=[study.name for study in self._stages.studies])

    def with_final_runs(self) -> "Submitted":
        """Add those that a search has chosen since."""
        known = {run.name for run in self.runs}
        later = [as_found(task, Queue()) for task in self._stages.finals() if task.folder.name not in known]
        return replace(self, runs=(*self.runs, *later), _next=None) if later else self

    def _statuses(self, queue: Queue | None = None) -> list[RunStatus]:
        names = {task.folder.name for task in self._stages.due()}.union(self._stages.dead_ends())
        return [status for status in read_status(self.out, queue).runs if status.run in names]

    def _progress(self, queue: Queue) -> str:
        statuses = self._statuses(queue)
        trials = [status for status in statuses if status.is_trial]
        is_searching = any(status.state in ("pending", "running") for status in trials)
        shown = trials if is_searching else [status for status in statuses if not status.is_trial] or trials
        counts = sorted(Counter(status.state for status in shown).items())
        percent = 100 * sum(status.step for status in shown) // max(1, sum(status.steps for status in shown))
        stage = ("Trials: " if shown is trials else "Final runs: ") if trials else ""
        return stage + ", ".join(f"{count} {state}" for state, count in counts) + f"; {percent}% of steps"


def submit_runs(
    make_stages: Callable[[], Stages],
    profile: Profile,
    origin: str,
    out: Path,
    *,
    dry_run: bool,
    device: DeviceType | None = None,
) -> Submitted:
    """`make_stages` is slow, so SLURM is asked first. Its folders must be under `out.resolve()`."""
    out = out.resolve()
    submission = Submission(profile, origin, out, with_tables=True)
    active = submission.check(dry_run=dry_run, device=device)
    stages = make_stages()

    def look(active: Queue) -> Submitted:
        # In this order, a trial that ends in between leaves no final run out of both.
        later = NextStage.of(stages, submission.profile, origin)
        if later:
            submission.check_later(math.ceil(later.count / profile.runs_per_job))
        return Submitted(out, profile, tuple(as_found(task, active) for task in stages.due()), stages, later)

    if dry_run:
        found = look(active)
        count = math.ceil(sum(run.state == "to queue" for run in found.runs) / profile.runs_per_job)
        return replace(found, script=submission.rehearse(count, has_next_stage=bool(found.later_runs)))
    with submission.sole_submitter() as active:
        found = look(active)
        works, later = works_for(found.runs, stages, profile, active), found._next
        if not later:
            stages.log_choices()
        stages.store()
        submission.queue(works, active, then=later.work(found.runs, active) if later else None)
    return replace(
        found,
        runs=tuple(as_queued(run, stages) for run in found.runs),
        tables_job_id=submission.tables_job_id,
        next_job_id=later.job_id if later else None,
    )
