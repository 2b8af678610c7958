"""Show a run's progress: a bar on a terminal, and plain lines anywhere else."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dccbench.records.formats import Progress, clock_text
from dccbench.runtime.terminal import errors, make_bars
from dccbench.training.monitor import Listener
from dccbench.training.task import Task

LINE_EVERY_S = 10

log = logging.getLogger(__name__)


@contextmanager
def showing_progress() -> Iterator[Listener]:
    if not errors.is_terminal:
        yield LogLines(LINE_EVERY_S)
        return
    with make_bars() as bars:
        bar = bars.add_task("starting", total=None)

        def show(task: Task, progress: Progress) -> None:
            bars.update(
                bar, completed=progress.step, total=progress.steps, description=progress_text(progress)
            )

        yield show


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
