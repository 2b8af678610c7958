"""How far a run has come, finished or not, from its folder alone."""

from typing import Literal

from dccbench.records import lock
from dccbench.records.curve import CurvePoint, read_curve
from dccbench.records.folder import LOCK, METRICS, StoredRun, read_metrics
from dccbench.records.formats import Progress

State = Literal["finished", "running", "failed", "stopped", "pending"]


def state_of(run: StoredRun) -> State:
    """`status` also asks SLURM, so it can tell a requeued or cancelled job from a stopped one."""
    if run.result:
        return "finished"
    if lock.is_held(run.folder / LOCK):
        return "running"
    if run.failure:
        return "failed"
    begun = any((run.folder / name).exists() for name in (Progress.FILE_NAME, CurvePoint.FILE_NAME, METRICS))
    return "stopped" if begun else "pending"


def progress_text(run: StoredRun) -> str:
    points = learning_curve(run)
    return state_of(run) + (f", logged to step {points[-1].step:,} of {run.spec.steps:,}" if points else "")


def learning_curve(run: StoredRun) -> list[CurvePoint]:
    """What the first release trained has no curve, even if it was resumed since. It gets a point an epoch."""
    points = read_curve(run.folder)
    earlier = [
        CurvePoint(
            epoch=row.step / run.spec.steps_per_epoch,
            loss=row.train_loss,
            **row.model_dump(include={"step", "lr", "top1", "top5"}),
        )
        for row in read_metrics(run.folder)
        if not points or row.step < points[0].step
    ]
    return [*earlier, *points]
