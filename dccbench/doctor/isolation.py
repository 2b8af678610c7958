"""Run a check in a forked process with a time limit, so that a crash or a hang costs that check alone.

CUDA does not survive a fork. So the caller may import torch, but must compute nothing.
"""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

from dccbench.errors import DisagreementError, InputError, one_line
from dccbench.runtime import processes

T = TypeVar("T")


class CheckError(Exception):
    """`fix` is given where the check knows a better one than its usual.

    `found_wrong` tells wrong values or a crash from a check that only could not be made.
    """

    def __init__(self, cause: str, fix: str | None = None, found_wrong: bool = False) -> None:
        super().__init__(cause, fix, found_wrong)
        self.cause, self.fix, self.found_wrong = cause, fix, found_wrong

    @classmethod
    def of(cls, error: Exception) -> "CheckError":
        if isinstance(error, CheckError):
            return error
        if isinstance(error, DisagreementError):
            return cls(str(error), None, True)
        # Such a message is a cause, then its fix.
        cause, _, fix = one_line(error).partition(". ")
        return cls(cause, fix) if isinstance(error, InputError) and fix else cls(one_line(error))


def isolated(call: Callable[[], T], limit_s: int) -> T:
    with started(call, limit_s) as answer:
        return answer()


@contextmanager
def started(call: Callable[[], T], limit_s: int) -> Iterator[Callable[[], T]]:
    """Yield a function that waits for the call's value, or raises `CheckError`."""

    def check(tell: processes.Tell) -> T:
        # A group of its own, so that its compilers and loader workers end with it.
        os.setpgid(0, 0)
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        logging.getLogger("dccbench").handlers = [logging.NullHandler()]
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        try:
            return call()
        except Exception as error:
            raise CheckError.of(error) from None

    def answer() -> T:
        try:
            return child.result(limit_s)
        except processes.CrashError as error:
            output.seek(0)
            last_lines = output.read().decode(errors="replace").strip().splitlines()[-1:]
            raise CheckError(
                ": ".join([str(error), *last_lines]), None, error.signal not in (0, signal.SIGKILL)
            ) from None

    with tempfile.TemporaryFile() as output, closing(processes.fork(check)) as child:
        try:
            yield answer
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.process_id, signal.SIGKILL)
