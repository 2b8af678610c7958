"""Show the progress of runs: a bar for each on a terminal, and plain lines anywhere else."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import Progress as Bars
from rich.progress import TaskID

from dccbench.records.formats import Progress, clock_text
from dccbench.runtime.terminal import errors, make_bars

LINE_EVERY_S = 10
REDRAW_EVERY_S = 0.25

# Takes a run's name and its progress, which is None once it has ended.
Show = Callable[[str, Progress | None], None]

log = logging.getLogger(__name__)


@contextmanager
def showing_progress(*, with_names: bool) -> Iterator[Show]:
    if not errors.is_terminal:
        yield LogLines(LINE_EVERY_S, with_names=with_names)
        return
    # No thread redraws them: a fork could inherit a lock that it held.
    with make_bars(auto_refresh=False) as bars:
        yield _RunBars(bars, with_names)


def progress_text(progress: Progress) -> str:
    parts = [
        progress.loss is not None and f"loss {progress.loss:.3f}",
        progress.top1 is not None and f"top-1 {progress.top1:.1f}",
        progress.images_per_second is not None and f"{progress.images_per_second:,.0f} img/s",
        progress.seconds_left is not None and f"{clock_text(progress.seconds_left)} left",
    ]
    return "  ".join(part for part in parts if part)


class LogLines:
    """For logs and pipes: a line at a run's first and last steps, and one every so often."""

    def __init__(self, every_s: float, *, with_names: bool = False) -> None:
        self._every_s, self._with_names = every_s, with_names
        self._last: dict[str, tuple[int, float]] = {}

    def __call__(self, name: str, progress: Progress | None) -> None:
        if not progress or progress.loss is None:
            return
        step, clock = self._last.get(name, (None, -math.inf))
        due = progress.step == progress.steps or time.monotonic() - clock > self._every_s
        if due and progress.step != step:
            self._last[name] = (progress.step, time.monotonic())
            start = f"{name}:" if self._with_names else " "
            log.info("%s step %d/%d  %s", start, progress.step, progress.steps, progress_text(progress))


class _RunBars:
    def __init__(self, bars: Bars, with_names: bool) -> None:
        self._bars, self._with_names = bars, with_names
        self._shown: dict[str, TaskID] = {}
        self._drawn = -math.inf

    def __call__(self, name: str, progress: Progress | None) -> None:
        if name not in self._shown:
            self._shown[name] = self._bars.add_task("starting", total=None)
        if progress:
            text = f"{name}  " * self._with_names + progress_text(progress)
            self._bars.update(
                self._shown[name], completed=progress.step, total=progress.steps, description=text
            )
        else:
            self._bars.remove_task(self._shown.pop(name))
        if not progress or time.monotonic() - self._drawn > REDRAW_EVERY_S:
            self._bars.refresh()
            self._drawn = time.monotonic()
