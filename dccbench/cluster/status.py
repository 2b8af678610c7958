"""Where an output folder's work stands: its runs, its searches and its sweep, with what the queue adds."""

import glob
import logging
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dccbench.cluster import scheduler
from dccbench.cluster.scheduler import SLURM_FOLDER
from dccbench.errors import InputError
from dccbench.records.folder import StoredRun, is_finished, read_runs
from dccbench.records.formats import Failure, Job
from dccbench.records.jobs import Queue, Status, UnansweredQueue, job_status
from dccbench.records.scaling import Scaling
from dccbench.records.status import RunStatus, differing_values, run_status
from dccbench.records.study import Arm, StudyRecord, read_studies
from dccbench.spec.axes import budget_part
from dccbench.spec.study import Point
from dccbench.study.stages import DEAD_END, arm_text, choice_text

# A sweep's job leaves this in its submission's folder. scaling.json alone could be an earlier sweep's.
SWEEP_FINISHED = "finished"
# Each folder in it has the record of the job that queues a search's final runs, and any failure of that job.
SEARCHES = f"{SLURM_FOLDER}/searches"
# This empty file there keeps the search from going on by itself.
CANCELLED = "cancelled"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyStatus:
    """Runs that no record lists have one of these for each suite and data set."""

    suite: str
    data: str
    # Its record's name.
    name: str | None
    runs: list[RunStatus]
    # How far its search has come, and what it chose.
    notes: list[str]


@dataclass(frozen=True)
class FolderStatus:
    studies: list[StudyStatus]
    # By run: what tells it from the others of its suite, data and model.
    values: dict[str, Point]

    @property
    def runs(self) -> list[RunStatus]:
        """Each once, though studies share runs."""
        by_name = {status.run: status for study in self.studies for status in study.runs}
        return [by_name[name] for name in sorted(by_name)]

    def as_rows(self) -> list[dict[str, Any]]:
        """Return what `status --json` prints."""
        members = {study.name: {status.run for status in study.runs} for study in self.studies if study.name}
        return [
            asdict(status)
            | {
                "date": status.date and status.date.isoformat(),
                "studies": [name for name, runs in members.items() if status.run in runs],
                "values": self.values.get(status.run, {}),
            }
            for status in self.runs
        ]


def read_status(out: Path, queue: Queue | None = None) -> FolderStatus:
    if queue is None:
        # Read first: a job that ends in between has its result by the time its folder is read.
        jobs = [*out.glob(f"runs/*/{Job.FILE_NAME}"), *out.glob(f"{SEARCHES}/*/{Job.FILE_NAME}")]
        queue = Queue() if all(is_finished(job.parent) for job in jobs) else read_queue(out)
    stored, records = {run.folder.name: run for run in read_runs(out)}, read_studies([out])
    statuses = {name: run_status(run, queue) for name, run in stored.items()}
    studies = []
    for record in records:
        if not any(map(record.is_superseded_by, records)):
            names = [name for arm in record.arms for name in arm.run_names if name in statuses]
            later, notes = _search_status(out, record, queue, stored) if record.rule.search else ([], [])
            runs = sorted(
                [*(statuses[name] for name in dict.fromkeys(names)), *later],
                key=lambda each: not each.is_trial,
            )
            studies.append(StudyStatus(record.suite, record.rule.data.name, record.name, runs, notes))
    listed, unlisted = {status.run for study in studies for status in study.runs}, defaultdict(list)
    for status in statuses.values():
        if status.run not in listed:
            unlisted[status.suite, status.data].append(status)
    studies += [StudyStatus(*key, None, runs, []) for key, runs in unlisted.items()]

    alike: dict[tuple[str, str], dict[str, StoredRun]] = defaultdict(dict)
    for study in studies:
        alike[study.suite, study.data] |= {
            each.run: stored[each.run] for each in study.runs if each.run in stored
        }
    values: dict[str, Point] = defaultdict(dict)
    for group in alike.values():
        for name, own in zip(group, differing_values([run.spec for run in group.values()]), strict=True):
            values[name] |= own
    return FolderStatus([study for study in studies if study.runs], values)


def _search_status(
    out: Path, study: StudyRecord, queue: Queue, stored: dict[str, StoredRun]
) -> tuple[list[RunStatus], list[str]]:
    """Return the final runs that have no folder yet, and the lines that describe the search."""
    trials = [stored.get(setting.trial or "") for arm in study.arms for setting in arm.settings]
    ended = sum(bool(trial and (trial.result or trial.has_lost)) for trial in trials)
    lines = [f"{ended} of {len(trials)} trials have ended. A trial's top-1 is on validation images."]
    told, unqueued, dead_ends = _next_stage(out, study, queue), [], []
    for arm in study.arms:
        choice = arm.choose(stored.get)
        lines.append(choice_text(arm, choice))
        if choice.setting:
            runs = ((seed, name) for seed, name in choice.setting.runs.items() if name not in stored)
            unqueued += [_row(study, arm, name, seed, _unqueued(told)) for seed, name in runs]
        elif not choice.is_waiting:
            dead_ends.append(_row(study, arm, arm_text(arm), 0, DEAD_END))
    if told and (unqueued or ended < len(trials)):
        lines.append(_next_stage_text(told, bool(unqueued)))
    return [*unqueued, *dead_ends], lines


def _next_stage(out: Path, study: StudyRecord, queue: Queue) -> Status | None:
    """Of several launches, one that is under way speaks, and otherwise the last."""
    found = []
    for folder in out.glob(f"{SEARCHES}/{glob.escape(study.name)}-*/"):
        if (folder / CANCELLED).exists():
            told = Status("cancelled", "cancelled", "the search was cancelled")
        elif record := Job.read(folder):
            told = job_status(out, record, queue, Failure.read(folder))
        else:
            told = Status("failed", "not_queued", "SLURM has no job that would queue the final runs")
        found.append((told.is_active, folder.stat().st_mtime, told))
    return max(found, key=lambda each: each[:2])[2] if found else None


def _unqueued(told: Status | None) -> Status:
    if not told:
        return Status("pending", "not_started", "not started")
    if told.is_active:
        return Status("pending", "not_queued", f"job {told.job_id} will queue it", log=told.log)
    state = "stopped" if told.state == "failed" else told.state
    return Status(state, "not_queued", f"not queued: {told.reason}", log=told.log)


def _next_stage_text(told: Status, is_unqueued: bool) -> str:
    if told.is_active:
        return f"Job {told.job_id} queues the final runs after the trials ({told.reason or 'running'})."
    if told.state == "unknown":
        return f"Job {told.job_id} is to queue the final runs, but {told.reason}."
    # A job that did all it could for the other arms has no cause to give.
    cause = f": {told.reason}" if is_unqueued or not told.job_id else ""
    return f"Nothing will queue the remaining final runs{cause}. Submit again once the trials have ended."


def _row(study: StudyRecord, arm: Arm, name: str, seed: int, status: Status) -> RunStatus:
    data = study.rule.data
    steps = study.rule.budget.at(budget_part(arm.values), study.name).total_steps(data.train_images)
    return RunStatus(
        **vars(status),
        run=name,
        suite=study.suite,
        data=data.name,
        model=arm.model.name,
        seed=seed,
        steps=steps,
    )


def newest_sweep_folder(out: Path) -> Path | None:
    """A run's job is recorded in the run's folder, and a sweep's in its submission's."""
    folders = (path.parent for path in out.glob(f"{SLURM_FOLDER}/*/{Job.FILE_NAME}"))
    times = {folder: job.time for folder in folders if (job := Job.read(folder))}
    return max(times, key=times.__getitem__, default=None)


class SweepStatus(Status):
    def __str__(self) -> str:
        line = f"Scaling sweep, job {self.job_id}: {self.state} ({self.reason})"
        return f"{line}\n  log: {self.log}" if self.log and not self.is_active else line


def sweep_status(out: Path, queue: Queue | None = None) -> SweepStatus | None:
    if not (folder := newest_sweep_folder(out)) or not (job := Job.read(folder)):
        return None
    told = SweepStatus(**vars(job_status(out, job, read_queue(out) if queue is None else queue)))
    if (folder / SWEEP_FINISHED).exists():
        return SweepStatus("finished", reason=f"see {out / 'scaling.csv'}", job_id=job.job_id)
    if told.state == "running" and (record := Scaling.read(out)) and not record.finished:
        return replace(told, reason=f"{len(record.points)} of {record.planned} points")
    return replace(told, reason=told.reason or "starting, or drawing its plots")


def read_queue(out: Path) -> Queue:
    if scheduler.is_installed():
        try:
            return scheduler.queued_jobs(out)
        except InputError as error:
            log.warning("%s", error)
    return UnansweredQueue()


def cancel_folder(out: Path) -> list[str]:
    """Return the cancelled jobs' ids. `submit --wait` could otherwise go on with a search that has no job."""
    for folder in out.glob(f"{SEARCHES}/*/"):
        (folder / CANCELLED).touch()
    return scheduler.cancel(out)
