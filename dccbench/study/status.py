"""Where a run stands, as far as its folder shows."""

from dataclasses import dataclass
from typing import Literal

from dccbench.records.folder import FolderState, StoredRun, folder_state
from dccbench.records.formats import Failure, Progress

State = FolderState | Literal["cancelled", "unknown"]


@dataclass(frozen=True)
class RunStatus:
    run: str
    suite: str
    model: str
    seed: int
    state: State
    step: int
    steps: int
    top1: float | None
    seconds_left: float | None
    restarts: int
    job_id: str | None
    # Why a job is pending, or why a run ended early.
    reason: str | None
    log: str | None
    # A trial's top-1 is on validation images.
    is_trial: bool = False


def folder_status(run: StoredRun, progress: Progress | None, ended_job: str | None = None) -> RunStatus:
    state, reason = folder_state(run, progress is not None, ended_job), None
    if state == "failed" and run.failure:
        reason = run.failure.cause
    elif run.has_lost:
        reason = "diverged, so this trial lost"
    elif state == "pending":
        reason = "not started"
    elif state == "stopped" and progress:
        reason = f"saved on {progress.stopped_by}" if progress.stopped_by else "its process is gone"
    return RunStatus(
        run=run.folder.name,
        suite=run.spec.suite,
        model=run.spec.model.name,
        seed=run.spec.seed,
        state=state,
        step=run.result.steps if run.result else progress.step if progress else 0,
        steps=run.spec.steps,
        top1=run.result.top1 if run.result else progress.top1 if progress else None,
        seconds_left=progress.seconds_left if progress and state == "running" else None,
        restarts=progress.restarts if progress else 0,
        job_id=None,
        reason=reason,
        log=str(run.folder / Failure.FILE_NAME) if state == "failed" else None,
        is_trial=run.spec.is_trial,
    )
