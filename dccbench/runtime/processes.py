"""Make a call in a process of its own, so that a crash costs that call alone.

This is not `multiprocessing`, which runs the caller's script again unless it forks, and gives a pool's worker
no children.
"""

import ctypes
import gc
import io
import json
import logging
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from multiprocessing import connection
from multiprocessing.connection import Connection
from typing import Any, Generic, NoReturn, TypeVar

from dccbench.runtime.signals import STOP_SIGNALS, StopSignals
from dccbench.spec.model import ModelSpec

T = TypeVar("T")
# What a child passes to this, its parent's function of the same type is called with.
Tell = Callable[..., None]

POLL_S = 0.1
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_OMP_PAUSE_SOFT = 1
_FRESH_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import _begin_fresh; _begin_fresh(*map(int, sys.argv[2:]))"
)

_logger = logging.getLogger("dccbench")


class CrashError(Exception):
    """The process gave no answer. `signal` is the one that ended it, or 0."""

    def __init__(self, ending: str, signal: int = 0) -> None:
        super().__init__(ending)
        self.signal = signal


class Child(Generic[T]):
    """Its log and what it prints come out through the parent. It ends when the parent does, even if killed.

    It starts with the stop signals blocked, so that `StopSignals` misses none.
    """

    def __init__(self, process_id: int, pipe: Connection, hear: Tell, label: str) -> None:
        self.process_id, self._pipe, self._hear, self._label = process_id, pipe, hear, label
        self._answer: tuple[T, Exception | None] | None = None
        self._exit_code: int | None = None

    def has_ended(self) -> bool:
        """Also pass on what it has sent. Its own children may keep the pipe open, so that proves nothing."""
        self._reap(os.WNOHANG)
        while self._answer is None and self._pipe.poll():
            try:
                message = self._pipe.recv()
            except (EOFError, OSError):
                self._reap(0)
                break
            self._handle(*message)
            if self._exit_code is None:
                break  # a talkative child must not keep its parent here
        if self._answer is not None:
            self._reap(0)
        return self._exit_code is not None

    def result(self, timeout_s: float = math.inf, stop: StopSignals | None = None) -> T:
        """Wait, passing on `stop`'s signals. Return or raise what the call did, or raise `CrashError`."""
        deadline, passed_on = time.monotonic() + timeout_s, 0
        while not self.has_ended():
            if time.monotonic() > deadline:
                raise CrashError(f"gave no answer in {timeout_s:.0f} s")
            if stop and stop.received != passed_on:
                self.send_signal(passed_on := stop.received)
            wait([self])
        if self._answer is None:
            if (code := self._exit_code or 0) < 0:
                raise CrashError(f"crashed ({signal.strsignal(-code)})", -code)
            raise CrashError(f"exited with status {code}")
        value, error = self._answer
        if error:
            raise error
        return value

    def send_signal(self, number: int) -> None:
        if self._exit_code is None:
            os.kill(self.process_id, number)

    def close(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._reap(0)
        self._pipe.close()

    def _reap(self, flags: int) -> None:
        if self._exit_code is None:
            try:
                ended, status = os.waitpid(self.process_id, flags)
            except ChildProcessError:  # the calling program ignores SIGCHLD
                ended, status = self.process_id, 0
            self._exit_code = os.waitstatus_to_exitcode(status) if ended else None

    def _handle(self, kind: str, *parts: Any) -> None:
        if kind == "log":
            name, level, text = parts
            logging.getLogger(name).log(
                level, "%s", f"{self._label}: {text.strip()}" if self._label else text
            )
        elif kind == "told":
            self._hear(*parts)
        elif kind == "answer":
            self._answer = parts[0], parts[1]
        else:
            print(*parts, end="", file=getattr(sys, kind))


def wait(children: Iterable[Child[Any]]) -> None:
    """Return when one has sent something, or after a moment."""
    connection.wait([child._pipe for child in children], POLL_S)


def can_fork() -> bool:
    """Whether a fork of this process could still train, whatever torch has computed here.

    With a GPU, even a backward pass on the CPU starts CUDA. macOS's own libraries do not survive a fork.
    """
    import torch

    return sys.platform == "linux" and not torch.cuda.is_available() and _openmp_pause() is not None


def _openmp_pause() -> Callable[[int], int] | None:
    """Return the function that ends the threads of torch's OpenMP, which a fork would wait for in vain."""
    library = sys.modules.get("torch._C")
    return getattr(ctypes.CDLL(library.__file__), "omp_pause_resource_all", None) if library else None


@contextmanager
def leaving_cuda_alone() -> Iterator[None]:
    """A library that asks for a GPU as it is imported would start CUDA, and spoil it for a fork."""
    before = os.environ.get(_ASK_NVML)
    os.environ[_ASK_NVML] = "1"
    try:
        yield
    finally:
        del os.environ[_ASK_NVML]
        os.environ.update({_ASK_NVML: before} if before else {})


def _hear_nothing(*parts: object) -> None:
    pass


def fork(call: Callable[[Tell], T], hear: Tell = _hear_nothing, label: str = "") -> Child[T]:
    """`label` goes before each line of the child's log."""
    if pause := _openmp_pause():
        pause(_OMP_PAUSE_SOFT)
    (ours, theirs), parent = connection.Pipe(), os.getpid()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if not (process_id := os.fork()):
            gc.freeze()  # a collection would copy every page that it looked at
            _serve(call, theirs, parent, _logger.getEffectiveLevel())
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return Child(process_id, ours, hear, label)


def run_isolated(call: Callable[[], T], timeout_s: float = math.inf) -> T:
    """Return the value of a call that may crash or take a GPU. It is pickled where a fork would not do."""
    told = partial(_telling_nothing, call)
    with closing(fork(told) if can_fork() else start_fresh(told, _hear_nothing, {})) as child:
        return child.result(timeout_s)


def apart_if_a_users(model: ModelSpec, call: Callable[[], T]) -> T:
    """A user's code may crash or take the GPU, so the launching process runs none of it."""
    return run_isolated(call) if model.user_code else call()


def _telling_nothing(call: Callable[[], T], tell: Tell) -> T:
    return call()


def start_fresh(call: Callable[[Tell], T], hear: Tell, variables: Mapping[str, str]) -> Child[T]:
    """Pickle the call to a new interpreter, which can fork. The caller's own variables outrank these."""
    ours, theirs = connection.Pipe()
    with theirs:
        os.set_inheritable(theirs.fileno(), True)
        numbers = (theirs.fileno(), os.getpid(), _logger.getEffectiveLevel())
        process_id = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-c", _FRESH_START, json.dumps(sys.path, default=str), *map(str, numbers)],
            {**variables, **os.environ},
            setsigmask=STOP_SIGNALS,
        )
    child: Child[T] = Child(process_id, ours, hear, "")
    try:
        with suppress(ConnectionError):  # its exit status will say more
            ours.send(call)
    except BaseException:
        child.close()
        raise
    return child


def _begin_fresh(descriptor: int, parent: int, level: int) -> NoReturn:
    pipe = Connection(descriptor)

    def load_and_call(tell: Tell) -> object:
        with leaving_cuda_alone():
            call = pipe.recv()
        return call(tell)

    _serve(load_and_call, pipe, parent, level)


def _serve(call: Callable[[Tell], object], pipe: Connection, parent: int, level: int) -> NoReturn:
    """Never return: a fork's stack and exit handlers are its parent's."""
    status = 1
    try:
        signal.set_wakeup_fd(-1)  # an event loop in the parent would take this process's signals for its own
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
        _logger.handlers, _logger.propagate = [_RelayedLog(pipe)], False
        _logger.setLevel(level)
        sys.stdout, sys.stderr = _RelayedText(pipe, "stdout"), _RelayedText(pipe, "stderr")
        try:
            pipe.send(("answer", call(lambda *parts: _send_or_end(pipe, "told", *parts)), None))
        except Exception as error:
            error.add_note(f"In the process that made the call:\n{traceback.format_exc()}")
            pipe.send(("answer", None, error))
    except SystemExit as asked:
        status = asked.code if isinstance(asked.code, int) else 1
    finally:
        os._exit(status)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_S)
    os.kill(os.getpid(), signal.SIGKILL)


class _RelayedLog(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        _send_or_end(self._pipe, "log", record.name, record.levelno, record.getMessage())


class _RelayedText(io.TextIOBase):
    """The parent's stream may be a notebook's cell, or keep its lines clear of progress bars."""

    encoding = "utf-8"

    def __init__(self, pipe: Connection, name: str) -> None:
        self._pipe, self._name = pipe, name

    def write(self, text: str) -> int:
        _send_or_end(self._pipe, self._name, text)
        return len(text)

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2


def _send_or_end(pipe: Connection, *message: object) -> None:
    """An error would be recorded as the run's own failure."""
    try:
        pipe.send(message)
    except ConnectionError:
        os._exit(1)
