"""Standard error: log lines, and progress bars where it is a terminal."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bars

# In a notebook, rich would make each line an output of its own.
errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)

_logger = logging.getLogger("dccbench")


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        errors.print(
            ("Warning: " if warning else "") + record.getMessage(), style="yellow" if warning else None
        )


def is_first_rank() -> bool:
    """torchrun starts one program for each rank, and the first speaks and writes for all."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK") == "0"


@contextmanager
def showing_log(*, always: bool = False) -> Iterator[None]:
    """Show progress and warnings, unless the calling program has set up logging itself."""
    with ExitStack() as undo:
        if always or not _logger.hasHandlers():
            _logger.addHandler(handler := _ToStderr())
            undo.callback(_logger.removeHandler, handler)
            undo.callback(_logger.setLevel, _logger.level)
            _logger.setLevel((_logger.level or logging.INFO) if is_first_rank() else logging.ERROR)
            undo.callback(setattr, _logger, "propagate", _logger.propagate)
            _logger.propagate = False
        yield


def make_bars(*, auto_refresh: bool = True) -> Bars:
    columns = (BarColumn(16), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    shown = errors.is_terminal and _logger.isEnabledFor(logging.INFO)
    return Bars(
        *columns,
        console=errors,
        transient=True,
        auto_refresh=auto_refresh,
        refresh_per_second=4,
        disable=not shown,
    )
