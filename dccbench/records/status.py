"""Where a run stands, and what tells it from the runs beside it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from dccbench.records import lock
from dccbench.records.curve import CurvePoint
from dccbench.records.folder import LOCK, METRICS, StoredRun
from dccbench.records.formats import Failure, Job, Progress
from dccbench.records.jobs import Queue, Status, failed, job_status
from dccbench.spec.run import RunSpec
from dccbench.spec.study import Point

LOST = "diverged, so this trial lost"


@dataclass(frozen=True, kw_only=True)
class RunStatus(Status):
    run: str
    suite: str
    data: str
    model: str
    seed: int
    steps: int
    step: int = 0
    top1: float | None = None
    seconds_left: float | None = None
    restarts: int = 0
    # A trial's top-1 is on validation images.
    is_trial: bool = False
    # Of its last launch if it has finished, and otherwise of the last that was heard of it.
    date: datetime | None = None


def run_status(run: StoredRun, queue: Queue | None = None) -> RunStatus:
    """With no queue, return the folder's own account, in which no run is cancelled or unknown."""
    spec, result, progress, job = run.spec, run.result, Progress.read(run.folder), Job.read(run.folder)
    status = _with_its_job(run, progress, job, queue) if job and queue is not None else _own(run, progress)
    heard = max((each.time for each in (progress, job, run.failure) if each), default=None)
    return RunStatus(
        **vars(status),
        run=run.folder.name,
        suite=spec.suite,
        data=spec.data.name,
        model=spec.model.name,
        seed=spec.seed,
        steps=spec.steps,
        step=result.steps if result else progress.step if progress else 0,
        top1=result.top1 if result else progress.top1 if progress else None,
        seconds_left=progress.seconds_left if progress and status.state == "running" else None,
        restarts=progress.restarts if progress else 0,
        is_trial=spec.is_trial,
        date=result.launches[-1].started if result and result.launches else heard,
    )


def _own(run: StoredRun, progress: Progress | None, ended_job: str | None = None) -> Status:
    """Return the folder's own account. A claim on the lock that `ended_job` left does not count."""
    if run.result:
        return Status("finished")
    if run.has_lost:
        return Status("finished", "diverged", LOST)
    if lock.is_held(run.folder / LOCK, ended_job):
        return Status("running")
    if run.failure:
        return replace(failed(run.failure), log=str(run.folder / Failure.FILE_NAME))
    if progress and progress.stopped_by:
        return Status("stopped", "saved", f"saved on {progress.stopped_by}")
    if any((run.folder / name).exists() for name in (Progress.FILE_NAME, CurvePoint.FILE_NAME, METRICS)):
        return Status("stopped", "process_gone", "its process is gone")
    return Status("pending", "not_started", "not started")


def _with_its_job(run: StoredRun, progress: Progress | None, job: Job, queue: Queue) -> Status:
    told = job_status(run.folder.parents[1], job, queue, run.failure)
    own = _own(run, progress, job.job_id if told.state in ("cancelled", "failed") else None)
    if not told.is_active and progress and not progress.job_id and progress.time > job.time:
        return own  # the run has since been launched by hand
    is_elsewhere = own.state == "running" and not told.is_active
    # A job that several runs share goes on without one that failed.
    knows_better = own.state == "finished" or is_elsewhere or (job.is_shared and own.state == "failed")
    return replace(own if knows_better else told, job_id=job.job_id, log=told.log or own.log)


def differing_values(specs: Sequence[RunSpec]) -> list[Point]:
    """Return, for each run, the values that tell it from others of the same model.

    A key that only follows an earlier one, as `min_lr` follows `lr`, is left out.
    """
    every = list(map(_values, specs))
    groups: list[object] = [(spec.model.name, spec.is_trial) for spec in specs]
    kept = []
    for key in dict.fromkeys(key for values in every for key in values):
        finer = [(group, json.dumps(values.get(key))) for group, values in zip(groups, every, strict=True)]
        if len(set(finer)) > len(set(groups)):
            # Numbered, so that the groups do not nest deeper with each key.
            numbers = {group: number for number, group in enumerate(finer)}
            groups = [numbers[group] for group in finer]
            kept.append(key)
    return [{key: values[key] for key in kept if values.get(key) is not None} for values in every]


def _values(spec: RunSpec) -> Point:
    model, code = spec.model, spec.model.user_code
    own_code = {**code.arguments, "code": code.sha256[:7]} if code else {}
    start = {"init": spec.init_id and spec.init_id[:7], "images": spec.data.fingerprint[:7]}
    return {**spec.budget.model_dump(mode="json"), **model.arguments, **own_code, **start}
