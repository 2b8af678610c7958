"""A lock that ends with its owner, on one machine or across a cluster.

On one machine a POSIX record lock decides. Unlike flock it is not inherited by forked loader workers,
which can outlive a killed trainer. Between machines it proves nothing: BeeGFS and Lustre may lock on
one node only, and NFS may keep a crashed node's lock. So the owner also creates a numbered claim
beside the lock and keeps touching it. Taking over means creating the next number, which only one can.
"""

import errno
import glob
import logging
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dccbench.errors import InputError
from dccbench.records.formats import Stored

TOUCH_EVERY_S = 10
# Twice the time for which NFS may show an old modification time.
EXPIRY_S = 120
RETRY_S = 0.5

_HELD_ELSEWHERE = (errno.EACCES, errno.EAGAIN)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# A process always gets a record lock that it already has, and loses it on closing any handle of the file.
_own_tokens: set[str] = set()

log = logging.getLogger(__name__)


class Owner(Stored):
    """What a claim holds. One that cannot be read has these defaults, and so is a stranger's."""

    token: str = ""
    machine: str = ""
    job_id: str | None = None
    restarts: int = 0


@dataclass(frozen=True)
class _Claim:
    path: Path
    number: int
    owner: Owner
    age_s: float


@contextmanager
def hold(path: Path, *, wait: bool = False) -> Iterator[bool]:
    """Yield whether this process got the lock."""
    while True:
        with ExitStack() as held:
            if (acquired := _acquire(path, held)) or not wait:
                yield acquired
                return
        # Not a blocking lock: it would not see the claims, and a signal would end it with an error.
        time.sleep(RETRY_S)


def is_held(path: Path, ended_job: str | None = None) -> bool:
    """Asking does not take the lock. A claim left by `ended_job` does not count."""
    claim = _newest_claim(path)
    if claim and claim.owner.token in _own_tokens:
        return True
    if claim and claim.owner.machine != _machine():
        return claim.age_s < EXPIRY_S and not (ended_job and claim.owner.job_id == ended_job)
    if not path.exists():
        return False
    with path.open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in _HELD_ELSEWHERE
    return False


def expire(path: Path, ended_job: str) -> None:
    """Spare the next owner the wait for a claim that a killed job left."""
    if (claim := _newest_claim(path)) and claim.owner.job_id == ended_job:
        os.utime(claim.path, (0, 0))


def _acquire(path: Path, held: ExitStack) -> bool:
    me, last = _this_launch(), _newest_claim(path)
    if last and last.owner.token in _own_tokens:
        return False
    # SLURM starts a job again only once it has given up on the launch before.
    is_requeued = last and me.job_id and last.owner.job_id == me.job_id and last.owner.restarts < me.restarts
    is_remote = last and last.owner.machine != me.machine
    if last and is_remote and not is_requeued and last.age_s < EXPIRY_S:
        return False
    is_locked = _try_record_lock(held.enter_context(path.open("ab")))
    if not (is_locked or is_remote or is_requeued):
        return False
    if not held.enter_context(_claiming(path, last, me)):
        return False
    if not is_locked:
        # The dead owner's record lock stays behind on the old file.
        path.unlink(missing_ok=True)
        _try_record_lock(held.enter_context(path.open("ab")))
    return True


def _try_record_lock(file: BinaryIO) -> bool:
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        if error.errno not in _HELD_ELSEWHERE:
            raise InputError(
                f"{file.name}: cannot be locked ({error.strerror}). Use a file system that supports locks."
            ) from None
        return False
    return True


@contextmanager
def _claiming(path: Path, last: _Claim | None, me: Owner) -> Iterator[bool]:
    number = last.number + 1 if last else 1
    claim = path.with_name(f".{path.name}.claim{number}")
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        yield False
        return
    released = threading.Event()
    _own_tokens.add(me.token)
    try:
        claim.write_text(me.model_dump_json(indent=1) + "\n")
        # The first look may have been at a cached listing.
        *older, (_, newest) = _claim_files(path)
        if newest == claim:
            for _, file in older:
                file.unlink(missing_ok=True)
            threading.Thread(target=_keep_claim, args=(path, me, released), daemon=True).start()
        yield newest == claim
    finally:
        released.set()
        claim.unlink(missing_ok=True)
        _own_tokens.discard(me.token)


def _keep_claim(path: Path, me: Owner, released: threading.Event) -> None:
    touched = time.time()
    while not released.wait(TOUCH_EVERY_S):
        with suppress(OSError):
            claim = _newest_claim(path)
            # With no claim at all after so long, another owner has come and gone.
            is_lost = claim.owner.token if claim else time.time() - touched > EXPIRY_S and path.exists()
            if claim and claim.owner.token == me.token:
                os.utime(claim.path)
                touched = time.time()
            elif is_lost and not released.is_set():
                log.error("%s: taken over while this process was stalled or cut off. Ending it.", path)
                # Any gentler end would write a checkpoint or a failure over the new owner's files.
                signal.raise_signal(signal.SIGKILL)


def _claim_files(path: Path) -> list[tuple[int, Path]]:
    prefix = f".{path.name}.claim"
    numbers = {file: file.name.removeprefix(prefix) for file in path.parent.glob(f"{glob.escape(prefix)}*")}
    return sorted((int(number), file) for file, number in numbers.items() if number.isdecimal())


def _newest_claim(path: Path) -> _Claim | None:
    for number, file in reversed(_claim_files(path)):
        with suppress(FileNotFoundError):
            try:
                owner = Owner.parse(file.read_bytes(), file)
            except InputError:
                owner = Owner()
            return _Claim(file, number, owner, time.time() - file.stat().st_mtime)
    return None


def _this_launch() -> Owner:
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return Owner(
        token=uuid.uuid4().hex,
        machine=_machine(),
        job_id=f"{array}_{task}" if array else os.environ.get("SLURM_JOB_ID"),
        restarts=int(os.environ.get("SLURM_RESTART_COUNT", 0)),
    )


def _machine() -> str:
    """Containers differ in host name, but share their kernel and so its record locks."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
