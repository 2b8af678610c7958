"""Turn stop signals into a flag that the loop reads between steps."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class StopSignals:
    """INT is Ctrl-C, TERM a cancellation or pre-emption, and USR2 SLURM's warning of the time limit."""

    def __init__(self) -> None:
        self.received = 0

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        # TERM outranks the others: a job that requeued itself after it would come back from scancel.
        self.received = max(
            self.received, number, key=lambda candidate: (candidate == signal.SIGTERM, candidate)
        )

    @contextmanager
    def caught(self) -> Iterator["StopSignals"]:
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
        previous = {number: signal.signal(number, self._note) for number in numbers}
        # A job starts with them blocked, so one that came while it was loading arrives here.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
