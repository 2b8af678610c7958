"""Keep a run's clocks, and publish its progress to a listener and to the run folder."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from dccbench.records.formats import Progress, clock_text, now
from dccbench.training.checkpoints import LoopState
from dccbench.training.task import Task

Listener = Callable[[Task, Progress], None]

FILE_EVERY_S = 2.0
DATA_WAIT_AFTER_S = 20.0
DATA_WAIT_SHARE = 0.25

log = logging.getLogger(__name__)


class Monitor:
    """Throughput leaves out evaluation, saving, and each launch's first step, which compiles."""

    def __init__(self, task: Task, state: LoopState, listener: Listener | None, started: float) -> None:
        """Ranks other than the first pass no listener, and publish nothing."""
        self._task, self._listener = task, listener
        self.timed_steps, self.timed_seconds = state.timed_steps, state.timed_seconds
        self._started = started - state.wall_time_s
        self._first_reading: tuple[int, float] | None = None
        self._first_batch: tuple[float, float] | None = None
        self._warned_of_waiting = False
        self._mark = self._written = time.monotonic()
        earlier = Progress.read(task.folder) if listener else None
        self._progress = Progress(
            step=state.step,
            steps=task.spec.steps,
            top1=state.epochs[-1].top1 if state.epochs else None,
            restarts=earlier.restarts + 1 if earlier else 0,
            job_id=task.job_id,
        )
        self.publish(now_too=True)

    @property
    def wall_time_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def images_per_second(self) -> float:
        if not self.timed_steps:
            return self._progress.step * self._task.spec.budget.batch_size / self.wall_time_s
        return self.timed_steps * self._task.spec.budget.batch_size / self.timed_seconds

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
            self.timed_steps += step - self._progress.step
            self.timed_seconds += clock - self._mark
            first_step, first_clock = self._first_reading
            seconds_left = (clock - first_clock) / (step - first_step) * (self._progress.steps - step)
        rate = self.images_per_second if self.timed_steps else None
        self.publish(step=step, loss=loss, images_per_second=rate, seconds_left=seconds_left)

    def publish(self, *, now_too: bool = False, **changes: object) -> None:
        """Update the progress, and restart the throughput clock. `now_too` writes the file at once."""
        self._progress = self._progress.model_copy(update={**changes, "time": now()})
        if self._listener:
            self._listener(self._task, self._progress)
            if now_too or time.monotonic() - self._written > FILE_EVERY_S:
                self._written = time.monotonic()
                with suppress(OSError):  # a full disk is reported when a checkpoint fails
                    self._progress.write(self._task.folder, durable=False)
        self._mark = time.monotonic()


def progress_text(progress: Progress) -> str:
    parts = [
        progress.loss is not None and f"loss {progress.loss:.3f}",
        progress.top1 is not None and f"top-1 {progress.top1:.1f}",
        progress.images_per_second is not None and f"{progress.images_per_second:,.0f} img/s",
        progress.seconds_left is not None and f"{clock_text(progress.seconds_left)} left",
    ]
    return "  ".join(part for part in parts if part)


class LogLines:
    """A listener for logs and pipes: a line at the first and last steps, and one every so often."""

    def __init__(self, every_s: float) -> None:
        self._every_s = every_s
        self._last = ("", 0, 0.0)

    def __call__(self, task: Task, progress: Progress) -> None:
        name, step, clock = self._last
        due = (
            name != task.folder.name
            or progress.step == progress.steps
            or time.monotonic() - clock > self._every_s
        )
        if due and progress.loss is not None and (name, step) != (task.folder.name, progress.step):
            self._last = (task.folder.name, progress.step, time.monotonic())
            log.info("  step %d/%d  %s", progress.step, progress.steps, progress_text(progress))
