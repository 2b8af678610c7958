"""How far a run has come, and what its loss and scores were on the way."""

import math
from typing import Any

import torch
from torch import Tensor

from dccbench.records.curve import CurvePoint
from dccbench.records.formats import Epoch
from dccbench.spec.run import RunSpec
from dccbench.training.evaluation import Score
from dccbench.training.step import StepResult
from dccbench.training.task import DivergedError

# Reading the loss makes the host wait for a GPU, so there it is read only this often.
GPU_STEPS_PER_READING = 25
POINTS_PER_EPOCH = 10
FEWEST_POINTS = 100


class History:
    def __init__(self, spec: RunSpec, device: torch.device, eval_every: float) -> None:
        self._spec, self._eval_every = spec, eval_every
        sparsest = max(GPU_STEPS_PER_READING, spec.steps_per_epoch // POINTS_PER_EPOCH)
        self._steps_per_point = max(1, min(spec.steps // FEWEST_POINTS, sparsest))
        self.step = self.skipped_steps = 0
        self.epochs: list[Epoch] = []
        self.points: list[CurvePoint] = []
        # Kept on the device: this epoch's loss, then since the last point the loss, the gradient's norm,
        # the steps with no finite norm, and all steps.
        self._sums = torch.zeros(5, dtype=torch.float64, device=device)
        self._unread: list[StepResult] = []
        self._last_reading = (0, 0.0)

    def add(self, result: StepResult) -> None:
        if self.step % self._spec.steps_per_epoch == 0:
            self._add_up()[0].zero_()
            self._last_reading = (self.step, 0.0)
        self._unread.append(result)
        self.step += 1

    def _add_up(self) -> Tensor:
        """Return the sums. Steps join them only when they are read, which spares each a dozen launches."""
        if self._unread:
            losses, norms = (torch.stack(column).double() for column in zip(*self._unread, strict=True))
            is_finite = norms.isfinite()
            columns = [losses, losses, norms.where(is_finite, 0), ~is_finite, torch.ones_like(losses)]
            self._sums += torch.stack(columns).sum(dim=1)
            self._unread.clear()
        return self._sums

    @property
    def is_last(self) -> bool:
        return self.step == self._spec.steps

    @property
    def ends_epoch(self) -> bool:
        return self.is_last or self.step % self._spec.steps_per_epoch == 0

    @property
    def evaluation_is_due(self) -> bool:
        """Intervals under an epoch start again with each one, and longer ones are whole epochs."""
        per_epoch = self._spec.steps_per_epoch
        interval = max(1, math.ceil(round(self._eval_every * per_epoch, 6)))
        return self.is_last or (self.step if interval > per_epoch else self.step % per_epoch) % interval == 0

    @property
    def point_is_due(self) -> bool:
        return self.step % self._steps_per_point == 0 or self.evaluation_is_due

    def read_loss(self) -> float:
        """Wait for the device, and return the mean loss since the last reading."""
        loss_sum = self._add_up()[0].item()
        if not math.isfinite(loss_sum):
            raise DivergedError(f"the loss is NaN or infinite by step {self.step}. Try a lower lr")
        (last_step, last_sum), self._last_reading = self._last_reading, (self.step, loss_sum)
        return (loss_sum - last_sum) / (self.step - last_step)

    def add_point(self, lr: float, images_per_second: float | None, score: Score | None) -> CurvePoint:
        epoch_loss, loss, norm, skipped, steps = self._add_up().tolist()
        self._sums[1:].zero_()
        self.skipped_steps += int(skipped)
        whole_epochs, earlier_steps = divmod(self.step - 1, self._spec.steps_per_epoch)
        if score and self.ends_epoch:
            train_loss = epoch_loss / (earlier_steps + 1)
            self.epochs.append(
                Epoch(epoch=whole_epochs + 1, step=self.step, lr=lr, train_loss=train_loss, **vars(score))
            )
        point = CurvePoint(
            step=self.step,
            epoch=self.step / self._spec.steps_per_epoch,
            loss=loss / steps,
            lr=lr,
            grad_norm=norm / (steps - skipped) if skipped < steps else None,
            images_per_second=images_per_second,
            held_out_loss=score.loss if score else None,
            top1=score.top1 if score else None,
            top5=score.top5 if score else None,
        )
        self.points.append(point)
        return point

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "skipped_steps": self.skipped_steps,
            "sums": self._add_up().tolist(),
            "epochs": [epoch.model_dump() for epoch in self.epochs],
            "points": [point.model_dump(exclude_none=True) for point in self.points],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.skipped_steps = state["step"], state["skipped_steps"]
        self._sums = self._sums.new_tensor(state["sums"])
        self._last_reading = (self.step, state["sums"][0])
        self.epochs = list(map(Epoch.model_validate, state["epochs"]))
        self.points = list(map(CurvePoint.model_validate, state["points"]))
