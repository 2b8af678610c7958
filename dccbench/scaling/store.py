"""What a new sweep does about the one that its folder already holds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.scaling import Scaling

SWEEP_LOCK = ".scaling.lock"

log = logging.getLogger(__name__)


def check_folder(out: Path, *, quick: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: not a folder. Choose another --out.")
    if (stored := Scaling.read(out)) and quick and not stored.settings.quick:
        raise InputError(
            f"{out / Scaling.FILE_NAME} holds a full sweep, which --quick would replace. "
            "Choose another --out, or delete that file."
        )


@contextmanager
def sole_sweep(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    with lock.hold(out / SWEEP_LOCK) as acquired:
        if not acquired:
            raise InputError(f"{out}: another sweep is writing here. Wait for it, or choose another --out.")
        try:
            yield
        finally:
            (out / SWEEP_LOCK).unlink(missing_ok=True)


def start_or_resume(new: Scaling, out: Path, *, same_memory_limit: bool) -> Scaling:
    """Return the record to add points to. A full sweep that cannot go on is kept under another name."""
    check_folder(out, quick=new.settings.quick)
    stored = Scaling.read(out)
    if (
        stored
        and not stored.finished
        and _identity(stored, same_memory_limit) == _identity(new, same_memory_limit)
    ):
        log.info("Resuming after %d of %d points.", len(stored.points), stored.planned)
        return stored
    if stored and stored.points and not stored.settings.quick:
        kept = out / f"scaling-{stored.started:%Y%m%d-%H%M%S}.json"
        (out / Scaling.FILE_NAME).replace(kept)
        log.warning("The folder's earlier sweep is kept as %s.", kept)
    new.write(out)
    return new


def _identity(record: Scaling, with_memory_limit: bool) -> tuple[object, ...]:
    """The default memory limit follows what is free, and so differs at every launch."""
    settings = record.settings.model_dump(exclude=None if with_memory_limit else {"memory_limit_mib"})
    return settings, record.hardware, record.libraries, record.code.source_sha256
