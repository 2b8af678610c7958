"""A lock that ends with its owner.

POSIX record locks work across NFS clients and, unlike flock, are not inherited by forked loader
workers, which can outlive a killed trainer.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dccbench.errors import InputError

_HELD_ELSEWHERE = (errno.EACCES, errno.EAGAIN)


@contextmanager
def hold(path: Path, *, wait: bool = False) -> Iterator[bool]:
    """Yield whether this process got the lock."""
    with path.open("ab") as file:
        try:
            os.lockf(file.fileno(), os.F_LOCK if wait else os.F_TLOCK, 0)
            acquired = True
        except OSError as error:
            if error.errno not in _HELD_ELSEWHERE:
                raise InputError(
                    f"{path}: cannot be locked ({error.strerror}). Use a file system that supports locks."
                ) from None
            acquired = False
        yield acquired


def is_held(path: Path) -> bool:
    """Whether another process holds the lock. Asking does not take it."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in _HELD_ELSEWHERE
    return False
