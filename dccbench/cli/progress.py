"""A bar on a terminal, and plain lines anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bars

from dccbench.cli.console import errors
from dccbench.records.formats import Progress
from dccbench.training.monitor import Listener, LogLines, progress_text
from dccbench.training.task import Task

LINE_EVERY_S = 10


def make_bars(enabled: bool = True) -> Bars:
    columns = (BarColumn(16), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    shown = enabled and errors.is_terminal
    return Bars(*columns, console=errors, transient=True, refresh_per_second=4, disable=not shown)


@contextmanager
def training_progress(enabled: bool) -> Iterator[Listener]:
    if not errors.is_terminal:
        yield LogLines(LINE_EVERY_S)
        return
    with make_bars(enabled) as bars:
        bar = bars.add_task("starting", total=None)

        def show(task: Task, progress: Progress) -> None:
            bars.update(
                bar, completed=progress.step, total=progress.steps, description=progress_text(progress)
            )

        yield show
