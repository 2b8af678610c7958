"""Copy a data set to a node's own disk, once for all the jobs on that node."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.spec.files import digest
from dccbench.spec.suite import DIGITS

CHUNK_BYTES = 2**24

log = logging.getLogger(__name__)


class Staging(NamedTuple):
    """Where a job copies its data, if anywhere, and what names the copy."""

    stage_to: str
    fingerprint: str


def stage(data: str, stage_to: str, fingerprint: str, should_stop: Callable[[], bool]) -> str:
    """Return where to read the data. `stage_to` may use the job's variables, such as $TMPDIR.

    A job that is told to stop has no time for a copy, and takes its one step on the original.
    """
    if not stage_to or data == DIGITS:
        return data
    root = Path(os.path.expandvars(stage_to)).expanduser()
    if "$" in str(root) or not root.is_absolute():
        raise InputError(
            f"stage_to is {str(root)!r} on this node. Use a full path, or a variable that jobs have."
        )
    # An archive has the fingerprint of its unpacked folder, but cannot be read from that folder's copy.
    file_name = Path(data).name if Path(data).is_file() else ""
    copy = root / f"dccbench-{os.getuid()}-{digest([fingerprint, file_name])[:16]}"
    root.mkdir(parents=True, exist_ok=True)
    while not copy.exists():
        if should_stop():
            log.warning("Told to stop before %s was staged.", data)
            return data
        with lock.hold(copy.with_suffix(".lock")) as acquired:
            if acquired and not copy.exists():
                log.info("Staging %s to %s", data, copy)
                if _copy_contents(Path(data), copy.with_suffix(".partial"), should_stop):
                    copy.with_suffix(".partial").rename(copy)
        if not acquired:
            time.sleep(lock.RETRY_S)
    return str(copy / file_name)


def _copy_contents(source: Path, target: Path, should_stop: Callable[[], bool]) -> bool:
    """Leave permissions behind: a read-only source would give a copy that cannot be finished or removed."""
    target.mkdir(exist_ok=True)
    return all(
        (_copy_contents if path.is_dir() else _copy_file)(path, target / path.name, should_stop)
        for path in (source.iterdir() if source.is_dir() else [source])
    )


def _copy_file(source: Path, target: Path, should_stop: Callable[[], bool]) -> bool:
    with source.open("rb") as reading, target.open("wb") as writing:
        while chunk := reading.read(CHUNK_BYTES):
            if should_stop():
                return False
            writing.write(chunk)
    return True
