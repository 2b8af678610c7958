"""Keep a run's clocks, and publish its progress and its curve to a listener and to the run folder."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dccbench.records.curve import extend_curve, write_curve
from dccbench.records.folder import write_metrics
from dccbench.records.formats import Progress, now
from dccbench.training.history import History
from dccbench.training.task import Task
from dccbench.training.tensorboard import Events

Listener = Callable[[Task, Progress], None]

FILE_EVERY_S = 2.0
DATA_WAIT_AFTER_S = 20.0
DATA_WAIT_SHARE = 0.25

log = logging.getLogger(__name__)


class Monitor:
    """Throughput leaves out evaluation, saving, and each launch's first step, which compiles.

    Until the run ends, a write that fails is ignored: a full disk is reported when a checkpoint fails.
    """

    def __init__(self, task: Task, listener: Listener | None) -> None:
        """Ranks other than the first pass no listener, and publish nothing."""
        self._task, self._listener = task, listener
        self._timed_steps, self._timed_seconds = self._at_last_point = 0, 0.0
        self._started = self._mark = self._written = time.monotonic()
        self._first_reading: tuple[int, float] | None = None
        self._first_batch: tuple[float, float] | None = None
        self._warned_of_waiting = False
        self._events: Events | None = None
        earlier = Progress.read(task.folder) if listener else None
        restarts = earlier.restarts + 1 if earlier else 0
        self._progress = Progress(step=0, steps=task.spec.steps, restarts=restarts, job_id=task.job_id)

    def state_dict(self) -> dict[str, Any]:
        return {
            "timed_steps": self._timed_steps,
            "timed_seconds": self._timed_seconds,
            "wall_time_s": self.wall_time_s,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._timed_steps, self._timed_seconds = self._at_last_point = (
            state["timed_steps"],
            state["timed_seconds"],
        )
        self._started -= state["wall_time_s"]

    def begin(self, history: History) -> None:
        """Take the folder's files back to the step that this launch starts from."""
        if self._listener:
            with suppress(OSError):
                write_curve(self._task.folder, history.points)
            self._events = Events(self._task.folder, history.step)
        self.publish(
            now_too=True, step=history.step, top1=history.epochs[-1].top1 if history.epochs else None
        )

    def log_point(self, history: History) -> None:
        point = history.points[-1]
        if self._listener:
            with suppress(OSError):
                if point.top1 is not None and history.ends_epoch:
                    write_metrics(self._task.folder, history.epochs)
                extend_curve(self._task.folder, point)
        if self._events:
            self._events.add(point)
        if point.top1 is not None:
            self.publish(top1=point.top1)

    def finish(self, history: History) -> None:
        write_metrics(self._task.folder, history.epochs)
        write_curve(self._task.folder, history.points)
        self.publish(now_too=True)

    def close(self) -> None:
        if self._events:
            self._events.close()

    def recent_speed(self) -> float | None:
        """Return the images a second since this was last asked."""
        (steps, seconds), self._at_last_point = self._at_last_point, (self._timed_steps, self._timed_seconds)
        images = (self._timed_steps - steps) * self._task.spec.budget.batch_size
        return images / (self._timed_seconds - seconds) if images else None

    @property
    def wall_time_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def images_per_second(self) -> float:
        if not self._timed_steps:
            return self._progress.step * self._task.spec.budget.batch_size / self.wall_time_s
        return self._timed_steps * self._task.spec.budget.batch_size / self._timed_seconds

    def got_batch(self, waited_s: float) -> None:
        """Say once if `waited_s`, the total wait for the loader, is much of the run's time."""
        # The first batch starts the workers, so the count begins after it.
        self._first_batch = self._first_batch or (time.monotonic(), waited_s)
        since, waited_before_s = self._first_batch
        elapsed_s = time.monotonic() - since
        if self._warned_of_waiting or elapsed_s <= DATA_WAIT_AFTER_S:
            return
        if (share := (waited_s - waited_before_s) / elapsed_s) > DATA_WAIT_SHARE:
            self._warned_of_waiting = True
            log.warning(
                "This run spends %.0f%% of its time waiting on data. "
                "More --workers, more CPUs or `dccbench data pack` would speed it up.",
                100 * share,
            )

    def trained(self, step: int, loss: float) -> None:
        """Call this once the device has caught up with `step`."""
        clock = time.monotonic()
        seconds_left = None
        if self._first_reading is None:
            self._first_reading = (step, clock)
        else:
            self._timed_steps += step - self._progress.step
            self._timed_seconds += clock - self._mark
            first_step, first_clock = self._first_reading
            seconds_left = (clock - first_clock) / (step - first_step) * (self._progress.steps - step)
        rate = self.images_per_second if self._timed_steps else None
        self.publish(step=step, loss=loss, images_per_second=rate, seconds_left=seconds_left)

    def publish(self, *, now_too: bool = False, **changes: object) -> None:
        """Update the progress, and restart the throughput clock. `now_too` writes the file at once."""
        self._progress = self._progress.model_copy(update={**changes, "time": now()})
        if self._listener:
            self._listener(self._task, self._progress)
            if now_too or time.monotonic() - self._written > FILE_EVERY_S:
                self._written = time.monotonic()
                with suppress(OSError):
                    self._progress.write(self._task.folder, durable=False)
        self._mark = time.monotonic()
