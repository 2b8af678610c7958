"""How far a run has come, finished or not, from its folder alone."""

from dccbench.records.curve import CurvePoint, read_curve
from dccbench.records.folder import METRICS, FolderState, StoredRun, folder_state, read_metrics
from dccbench.records.formats import Progress


def state_of(run: StoredRun) -> FolderState:
    """`status` also asks SLURM, so it can tell a requeued or cancelled job from a stopped one."""
    begun = any((run.folder / name).exists() for name in (Progress.FILE_NAME, CurvePoint.FILE_NAME, METRICS))
    return folder_state(run, begun)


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
