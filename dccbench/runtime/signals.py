"""Turn stop signals into a flag that the loop reads between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class StopSignals:
    """INT is Ctrl-C, TERM a cancellation or pre-emption, and USR2 SLURM's warning of the time limit."""

    def __init__(self, *, is_child: bool = False) -> None:
        """A second Ctrl-C ends the program at once. A child gets each twice: its parent passes them on."""
        self.received = 0
        self._is_child = is_child

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT and not self._is_child:
            raise KeyboardInterrupt
        self.add(number)

    def add(self, number: int) -> None:
        # TERM outranks the others: a job that requeued itself after it would come back from scancel.
        self.received = max(
            self.received, number, key=lambda candidate: (candidate == signal.SIGTERM, candidate)
        )

    @contextmanager
    def caught(self) -> Iterator["StopSignals"]:
        with ExitStack() as undo:
            # Only the main thread may set handlers, or receives signals.
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    undo.callback(signal.signal, number, signal.signal(number, self._note))
                # A job starts with them blocked, so one that came while it was loading arrives here.
                blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
                undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
            yield self
