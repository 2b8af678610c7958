"""What a new sweep does about the one that its folder already holds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.scaling import PAPER_MIXERS, Scaling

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
    """Return the record to add points to. A full sweep that loses any is first kept under another name."""
    check_folder(out, quick=new.settings.quick)
    stored, record = Scaling.read(out), new
    # With no mixer of the user's to add, a finished sweep is asked for anew.
    if stored and (not stored.finished or any(mixer not in PAPER_MIXERS for mixer in new.mixers())):
        if unlike := _differences(stored, new, same_memory_limit):
            log.warning("The folder's sweep differs in its %s, so every mixer is timed again.", unlike)
        else:
            record = _joined(stored, new)
            log.info("Resuming after %d of %d points.", len(record.points), record.planned)
    if stored and len(record.points) < len(stored.points) and not stored.settings.quick:
        latest = max(subject.added or stored.started for subject in stored.subjects)
        kept = out / f"scaling-{latest:%Y%m%d-%H%M%S}.json"
        (out / Scaling.FILE_NAME).replace(kept)
        log.warning("The folder's earlier sweep is kept as %s.", kept)
    record.write(out)
    return record


def _differences(stored: Scaling, new: Scaling, with_memory_limit: bool) -> str:
    """The default memory limit follows what is free, and so differs at every launch."""
    ignored = None if with_memory_limit else {"memory_limit_mib"}
    same = {
        "settings": stored.settings.model_dump(exclude=ignored) == new.settings.model_dump(exclude=ignored),
        "hardware": stored.hardware == new.hardware,
        "libraries": stored.libraries == new.libraries,
        "version of dccbench": stored.code.source_sha256 == new.code.source_sha256,
    }
    return " and ".join(name for name, is_same in same.items() if not is_same)


def _joined(stored: Scaling, new: Scaling) -> Scaling:
    """A record holds no code, so a mixer that is not asked for again stays only if it is complete."""
    asked = {subject.name: subject for subject in new.subjects}
    incomplete = {mixer for mixer, *_ in stored.missing()}
    kept = {}
    for subject in stored.subjects:
        again = asked.get(subject.name)
        if again and again.model.identity() == subject.model.identity():
            kept[subject.name] = again.model_copy(update={"added": subject.added})
        elif again:
            log.info("%s has changed, so it is timed again.", subject.name)
        elif subject.name in incomplete:
            log.warning("%s is unfinished and not among --models, so it leaves the sweep.", subject.name)
        else:
            kept[subject.name] = subject
    added = [each.model_copy(update={"added": new.started}) for each in new.subjects if each.name not in kept]
    points = tuple(point for point in stored.points if point.mixer in kept)
    underway = tuple(place for place in stored.underway if place[0] in kept)
    return stored.model_copy(
        update={"subjects": (*kept.values(), *added), "points": points, "underway": underway}
    )
