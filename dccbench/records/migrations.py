"""What the files of older releases lack, worked out from what they do hold. Nothing is written back."""

from safetensors import SafetensorError, safe_open

from dccbench.records.curve import CurvePoint, read_curve
from dccbench.records.folder import WEIGHTS, StoredRun, read_metrics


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


def has_batch_norm(run: StoredRun) -> bool:
    """The first release did not record it, but its weights hold the running statistics."""
    if run.result and run.result.batch_norm is not None:
        return run.result.batch_norm
    try:
        with safe_open(run.folder / WEIGHTS, "numpy") as weights:
            return any(name.endswith("running_var") for name in weights.keys())  # noqa: SIM118
    except (OSError, SafetensorError):  # tables need no weights
        return False
