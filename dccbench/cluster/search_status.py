"""Where each search stands: its choices, the runs that have no folder yet, and the job to queue them."""

import glob
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dccbench.cluster import scheduler
from dccbench.cluster.scheduler import SLURM_FOLDER, Queue
from dccbench.cluster.status import JobStatus, job_status, queue_if_needed, run_statuses
from dccbench.records.folder import read_run
from dccbench.records.formats import Failure, Job
from dccbench.records.study import Arm, StudyRecord, read_studies
from dccbench.spec.axes import budget_part
from dccbench.spec.files import digest
from dccbench.study.choices import ALL_DIVERGED, arm_text, choice_text
from dccbench.study.stages import Stages
from dccbench.study.status import RunStatus, State

# Each folder in it has the record of the job that queues a search's final runs, and any failure of that job.
SEARCHES = f"{SLURM_FOLDER}/searches"
# This empty file there keeps the search from going on by itself.
CANCELLED = "cancelled"


@dataclass(frozen=True)
class FolderStatus:
    runs: list[RunStatus]
    # A few lines for each search.
    searches: list[str]


def next_stage_folder(stages: Stages) -> Path:
    """Launches of one study with other models or seeds each go on by themselves."""
    return stages.out / SEARCHES / f"{stages.studies[0].name}-{digest(sorted(stages.tasks))[:10]}"


def cancel_folder(out: Path) -> list[str]:
    """Return the cancelled jobs' ids. `submit --wait` could otherwise go on with a search that has no job."""
    for folder in out.glob(f"{SEARCHES}/*/"):
        (folder / CANCELLED).touch()
    return scheduler.cancel(out)


def read_status(out: Path, queue: Queue | None = None) -> FolderStatus:
    if queue is None:
        queue = queue_if_needed(out, any(out.glob(f"{SEARCHES}/*/{Job.FILE_NAME}")))
    runs, searches, studies = run_statuses(out, queue), [], read_studies([out])
    for study in studies:
        if study.rule.search and not any(map(study.is_superseded_by, studies)):
            more, text = _search_status(out, study, queue, {status.run for status in runs})
            runs += more
            searches.append(text)
    return FolderStatus(runs, searches)


def _search_status(
    out: Path, study: StudyRecord, queue: Queue | None, known: set[str]
) -> tuple[list[RunStatus], str]:
    find_run = cache(lambda name: read_run(out / "runs" / name))
    trials = [find_run(setting.trial) for arm in study.arms for setting in arm.settings]
    ended = sum(bool(trial and (trial.result or trial.has_lost)) for trial in trials)
    lines = [f"Search {study.name}: {ended} of {len(trials)} trials have ended."]
    told, rows, is_unqueued = _next_stage(out, study, queue), [], False
    for arm in study.arms:
        choice = arm.choose(find_run)
        lines.append(choice_text(arm, choice))
        if choice.setting:
            for seed, name in choice.setting.runs.items():
                if name not in known:
                    rows.append(_row(study, arm, name, seed, *_unqueued(told), told.log if told else None))
                    is_unqueued = True
        elif not choice.is_waiting:
            rows.append(_row(study, arm, arm_text(arm), 0, "failed", ALL_DIVERGED, None))
    if told and (is_unqueued or ended < len(trials)):
        lines.append(_next_stage_text(told, is_unqueued))
    return rows, "\n  ".join(lines)


def _next_stage(out: Path, study: StudyRecord, queue: Queue | None) -> JobStatus | None:
    """Of several launches, one that is under way speaks, and otherwise the last."""
    found = []
    for folder in out.glob(f"{SEARCHES}/{glob.escape(study.name)}-*/"):
        record, failure = Job.read(folder), Failure.read(folder)
        if (folder / CANCELLED).exists():
            told = JobStatus("", "cancelled", "the search was cancelled")
        elif record:
            told = job_status(out, record, queue, failure)
        else:
            told = JobStatus("", "failed", "SLURM has no job that would queue the final runs")
        found.append((told.is_active, folder.stat().st_mtime, told))
    return max(found, key=lambda each: each[:2])[2] if found else None


def _unqueued(told: JobStatus | None) -> tuple[State, str | None]:
    if not told:
        return "pending", "not started"
    if told.is_active:
        return "pending", f"job {told.job_id} will queue it"
    return "stopped" if told.state == "failed" else told.state, f"not queued: {told.reason}"


def _next_stage_text(told: JobStatus, is_unqueued: bool) -> str:
    if told.is_active:
        return f"Job {told.job_id} queues the final runs after the trials ({told.reason or 'running'})."
    if told.state == "unknown":
        return f"Job {told.job_id} is to queue the final runs, but {told.reason}."
    # A job that did all it could for the other arms has no cause to give.
    cause = f": {told.reason}" if is_unqueued or not told.job_id else ""
    return f"Nothing will queue the remaining final runs{cause}. Submit again once the trials have ended."


def _row(
    study: StudyRecord, arm: Arm, name: str, seed: int, state: State, reason: str | None, log: str | None
) -> RunStatus:
    budget = study.rule.budget.at(budget_part(arm.values), study.name)
    steps = budget.total_steps(study.rule.data.train_images)
    return RunStatus(
        name, study.suite, arm.model.name, seed, state, 0, steps, None, None, 0, None, reason, log
    )
