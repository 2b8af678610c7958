"""Write a report's files, and never replace or delete one that dccbench did not write."""

import fcntl
import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records.atomic import write_atomically
from dccbench.records.migrations import is_unlisted_output

# The checksum and name of each file that was written to its folder.
LEDGER = ".written"

log = logging.getLogger(__name__)


def write_files(folder: Path, files: Mapping[str, bytes | None], *, after_work: bool = False) -> None:
    """Write these files, and delete those given as None. A user's file in the way stops all of it.

    `after_work` is for the end of training or timing, which must not fail: that file alone is passed over.
    """
    users = _users_files(folder, files)
    if in_the_way := [name for name, content in files.items() if content is not None and name in users]:
        _refuse(folder / in_the_way[0], len(in_the_way) - 1, after_work=after_work)
    new = {name: content for name, content in files.items() if content is not None and name not in users}
    if not (new or folder.is_dir()):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LEDGER).open("a", encoding="utf-8") as ledger:
        with suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(ledger, fcntl.LOCK_EX)
        others = {line for line in _ledger(folder) if line[1] not in files.keys() - users}
        current = {(_checksum(content), name) for name, content in new.items()}
        # Until every file is replaced, both its contents are listed, in case this is cut short.
        print(*map(" ".join, current), sep="\n", file=ledger, flush=True)
        for name in files.keys() - users:
            if name in new:
                write_atomically(folder / name, new[name], durable=False)
            else:
                (folder / name).unlink(missing_ok=True)
        ledger.truncate(0)
        print(*map(" ".join, sorted(others | current, key=itemgetter(1, 0))), sep="\n", file=ledger)


def may_replace(path: Path, signature: str, *, after_work: bool = False) -> bool:
    """Whether a lone file is absent, empty or dccbench's, which has `signature` near its start."""
    if path.exists() and (head := path.read_bytes()[:1000]) and signature.encode() not in head:
        _refuse(path, 0, after_work=after_work)
        return False
    return True


def _ledger(folder: Path) -> set[tuple[str, str]]:
    lines = (folder / LEDGER).read_text("utf-8").splitlines() if (folder / LEDGER).exists() else []
    return {line.partition(" ")[::2] for line in lines if line}


def _users_files(folder: Path, files: Mapping[str, bytes | None]) -> set[str]:
    """Return the names under which the folder holds something that dccbench did not write."""
    found = {name: (folder / name).read_bytes() for name in files if (folder / name).exists()}
    written = _ledger(folder)
    listed = {name for _, name in written}
    return {
        name
        for name, content in found.items()
        if content != files[name] and (_checksum(content), name) not in written
        if name in listed or not is_unlisted_output(folder / name)
    }


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _refuse(path: Path, more: int, *, after_work: bool) -> None:
    others = f" (and {more} more)" * bool(more)
    message = f"{path}{others}: dccbench did not write this, or it has been edited, so it is left as it is."
    if not after_work:
        raise InputError(f"{message} Move it, or write to another place.")
    log.warning("%s Move it, then run `dccbench tables`.", message)
