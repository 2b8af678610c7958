"""Run a call in a forked process with a time limit, so that a crash or a hang costs that call alone.

Neither CUDA nor OpenMP's threads survive a fork. So the caller may import torch, but must compute nothing.
"""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dccbench.errors import InputError, one_line

T = TypeVar("T")

FORK = multiprocessing.get_context("fork")
POLL_S = 0.1
# A child whose parent was killed ends itself this long after its limit.
ORPHAN_S = 10


class CheckError(Exception):
    """`fix` is given where the check knows a better one than its usual."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    @classmethod
    def of(cls, error: Exception) -> "CheckError":
        if isinstance(error, CheckError):
            return error
        # Such a message is a cause, then its fix.
        cause, _, fix = one_line(error).partition(". ")
        return cls(cause, fix) if isinstance(error, InputError) and fix else cls(one_line(error))


def isolated(call: Callable[[], T], limit_s: int) -> T:
    with started(call, limit_s) as answer:
        return answer()


@contextmanager
def started(call: Callable[[], T], limit_s: int) -> Iterator[Callable[[], T]]:
    """Yield a function that waits for the call's value, or raises `CheckError`."""
    reader, writer = FORK.Pipe(duplex=False)
    deadline = time.monotonic() + limit_s

    def child() -> None:
        # A group of its own, so that its compilers and loader workers end with it.
        os.setpgid(0, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(limit_s + ORPHAN_S)
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        try:
            writer.send(call())
        except Exception as error:
            writer.send(CheckError.of(error))

    def answer() -> T:
        while not reader.poll(POLL_S) and process.is_alive():
            if time.monotonic() > deadline:
                raise CheckError(f"gave no answer in {limit_s} s")
        if not reader.poll():
            output.seek(0)
            last_lines = output.read().decode(errors="replace").strip().splitlines()[-1:]
            raise CheckError(": ".join([_ending(process.exitcode or 0), *last_lines]))
        value: T | CheckError = reader.recv()
        if isinstance(value, CheckError):
            raise value
        return value

    with reader, writer, tempfile.TemporaryFile() as output:
        process = FORK.Process(target=child)
        process.start()
        assert process.pid
        try:
            yield answer
        finally:
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join(ORPHAN_S)


def _ending(code: int) -> str:
    return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
