"""The entry point. It imports nothing slow until it is ready for Ctrl-C."""

import os
import signal
import sys
import traceback
from types import FrameType

INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        from dccbench.cli.commands import run_command

        run_command()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGINT, previous)


def _interrupt(number: int, frame: FrameType | None) -> None:
    # A library that is being imported may swallow the exception, turn it into another, or abort.
    if any("importlib._bootstrap" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)):
        os._exit(INTERRUPTED)
    raise KeyboardInterrupt
