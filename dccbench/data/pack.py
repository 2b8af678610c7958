"""Write a source once as a few Arrow files. sources/packed.py reads them."""

import hashlib
import io
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import simplejpeg  # type: ignore[import-untyped]
from PIL import Image

from dccbench.data.check import WINDOW_IMAGES, OnProgress
from dccbench.data.classes import standard_names
from dccbench.data.content_order import decoding_marks
from dccbench.data.dataset import open_source, open_test
from dccbench.data.decode import bits_used, upright_turn
from dccbench.data.flaws import unused_splits
from dccbench.data.sources.names import TEST, is_stray
from dccbench.data.sources.packed import MANIFEST, SCHEMA, UNFINISHED, Manifest, Shard, shard_path
from dccbench.data.splits import DecodedSplit, EncodedSplit, Source, Split
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.atomic import PARTIAL_SUFFIX
from dccbench.spec.files import digest

log = logging.getLogger(__name__)

# About 1 GB of ImageNet, which is the most that an interruption loses.
SHARD_IMAGES = 8192
JPEG_QUALITY = 90
_STAMP_KEY = b"dccbench.source"


@dataclass(frozen=True)
class _Job:
    """One shard. `stamp` changes when anything that goes into it does."""

    path: Path
    split: Split
    rows: range
    stamp: str


def pack(location: str, out: Path, short_side: int | None, workers: int, on_progress: OnProgress) -> Manifest:
    """Write `out`, or finish it. The manifest comes last, so a reader never takes a part for the whole."""
    _check_target(location, out)
    source = open_source(location)
    for line in unused_splits(source):
        log.warning("%s", line)
    splits = source.splits | _spare_test(location, source)
    jobs = {name: list(_jobs(out, name, split, short_side)) for name, split in splits.items()}
    if _is_finished(out, source, jobs):
        manifest = _manifest(source, jobs, short_side)
        if Manifest.read(out) != manifest:
            with suppress(OSError):  # an older release's pack may be read-only by now
                manifest.write(out)
        return manifest
    out.mkdir(parents=True, exist_ok=True)
    with lock.hold(out / UNFINISHED) as acquired:
        if not acquired:
            raise InputError(f"{out}: another process is packing into it. Wait for that one.")
        # That process may have ended since the look above.
        if not _is_finished(out, source, jobs):
            _write_shards(out, _of(jobs, *jobs), short_side, workers, on_progress)
        manifest = _manifest(source, jobs, short_side)
        manifest.write(out)
        (out / UNFINISHED).unlink(missing_ok=True)
    return manifest


def _spare_test(location: str, source: Source) -> dict[str, Split]:
    """Only a search needs it, so the rest is worth packing without it."""
    try:
        return {TEST: open_test(location, source).held_out} if source.has_spare_test else {}
    except InputError as error:
        log.warning("The test split is left out of the pack. %s", error)
        return {}


def _check_target(location: str, out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file. Give --out a new folder.")
    if out.resolve().is_relative_to(Path(location).expanduser().resolve()):
        raise InputError(f"{out}: is inside the data. Give --out a folder outside {location}.")
    names = {path.name for path in out.glob("*") if not is_stray(path.name)}
    if names and not names & {MANIFEST, UNFINISHED}:
        raise InputError(f"{out}: holds other files. Give --out a new or empty folder.")


def _jobs(out: Path, name: str, split: Split, short_side: int | None) -> Iterator[_Job]:
    marks = decoding_marks(split) if short_side else []
    for number, start in enumerate(range(0, len(split), SHARD_IMAGES)):
        rows = slice(start, start + SHARD_IMAGES)
        content = hashlib.sha256(split.labels[rows].tobytes())
        if isinstance(split, EncodedSplit):
            content.update(split.stamp(rows).encode())
        elif isinstance(split, DecodedSplit):
            content.update(split.pixels[rows].tobytes())
        stamp = digest([content.hexdigest(), short_side, *marks])
        yield _Job(shard_path(out, name, number), split, range(len(split))[rows], stamp)


def _of(jobs: dict[str, list[_Job]], *splits: str) -> list[_Job]:
    return [job for name in splits for job in jobs.get(name, [])]


def _stamp(classes: tuple[str, ...], jobs: list[_Job]) -> str:
    return digest([classes, [job.stamp for job in jobs]])


def _is_finished(out: Path, source: Source, jobs: dict[str, list[_Job]]) -> bool:
    if not (manifest := Manifest.read(out)):
        return False
    same_classes = standard_names(manifest.classes) == source.classes
    same_images = manifest.source_stamp == _stamp(manifest.classes, _of(jobs, *source.splits))
    if not (same_classes and same_images and manifest.test_stamp in (None, _stamp((), _of(jobs, TEST)))):
        # Jobs may be reading it, so it is never replaced.
        raise InputError(
            f"{out}: holds a pack of other data or another size, or one that an older release decoded "
            "differently. Remove it, or change --out."
        )
    return all(_stamp_in(job.path) == job.stamp for job in _of(jobs, *jobs))


def _stamp_in(shard: Path) -> str | None:
    """Return the stamp that `data pack` gave a file, or None if the file is damaged or not its own."""
    try:
        with pa.OSFile(os.fsencode(shard)) as file:
            return str(pa.ipc.open_file(file).schema.metadata[_STAMP_KEY].decode())
    except (KeyError, OSError, TypeError, pa.ArrowException):
        return None


def _write_shards(
    out: Path, jobs: list[_Job], short_side: int | None, workers: int, on_progress: OnProgress
) -> None:
    to_write = [job for job in jobs if _stamp_in(job.path) != job.stamp]
    listed = Manifest.read(out)
    for job in to_write:
        # Only a shard that the manifest lists is known to be ours when it is damaged.
        is_listed = listed and (listed.test or not job.path.name.startswith(TEST))
        if job.path.exists() and not _stamp_in(job.path) and not is_listed:
            raise InputError(f"{job.path}: was not written by `data pack`. Move it, or change --out.")
    # An interrupted pack of other data may have left more shards, and half of one.
    for name in ("train", "held-out", TEST):
        pattern = f"{name}-{'[0-9]' * 5}.arrow"
        left_over = filter(_stamp_in, set(out.glob(pattern)) - {job.path for job in jobs})
        for path in (*left_over, *out.glob(f".{pattern}{PARTIAL_SUFFIX}")):
            path.unlink()
    total = sum(len(job.rows) for job in jobs)
    done = total - sum(len(job.rows) for job in to_write)

    def advance(images: int) -> None:
        nonlocal done
        done += images
        on_progress(done, total)

    # Threads are enough: reading, decoding, resizing and encoding all release the interpreter's lock.
    with ThreadPoolExecutor(workers) as pool:
        for job in to_write:
            _write_shard(job, short_side, pool, advance)


def _write_shard(
    job: _Job, short_side: int | None, pool: ThreadPoolExecutor, advance: Callable[[int], None]
) -> None:
    schema = SCHEMA.with_metadata({_STAMP_KEY: job.stamp})
    unfinished = job.path.with_name(f".{job.path.name}{PARTIAL_SUFFIX}")
    try:
        with unfinished.open("wb") as file:
            with pa.ipc.new_file(file, schema) as writer:
                for start in range(0, len(job.rows), WINDOW_IMAGES):
                    rows = job.rows[start : start + WINDOW_IMAGES]
                    images = list(pool.map(partial(_file_to_store, job.split, short_side), rows))
                    labels = job.split.labels[rows.start : rows.stop]
                    writer.write_batch(pa.record_batch([images, labels], schema=schema))
                    advance(len(rows))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(job.path)
    except OSError as error:
        raise InputError(f"{job.path}: {error.strerror}. Mend that, and run this again to go on.") from None
    finally:
        unfinished.unlink(missing_ok=True)


def _file_to_store(split: Split, short_side: int | None, index: int) -> bytes:
    """Every image is decoded, so that a finished pack holds no bad file."""
    if isinstance(split, EncodedSplit):
        content = split.encoded(index)
        image = split.decode(index, content)
    else:
        content, image = None, split.image(index)
    if short_side and min(image.size) > short_side:
        width, height = (round(side * short_side / min(image.size)) for side in image.size)
        smaller = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
        jpeg: bytes = simplejpeg.encode_jpeg(smaller, JPEG_QUALITY, colorsubsampling="420")
        return jpeg
    # Beside resized images, a small one must not depend on how the pack is then decoded.
    if content is None or (short_side and (bits_used(content) or upright_turn(content) is not None)):
        lossless = io.BytesIO()
        image.save(lossless, "PNG")
        return lossless.getvalue()
    return content


def _shards(jobs: list[_Job]) -> tuple[Shard, ...]:
    return tuple(Shard(images=len(job.rows), bytes=job.path.stat().st_size) for job in jobs)


def _manifest(source: Source, jobs: dict[str, list[_Job]], short_side: int | None) -> Manifest:
    return Manifest(
        resized_to=min(filter(None, (short_side, source.resized_to)), default=None),
        source_stamp=_stamp(source.classes, _of(jobs, *source.splits)),
        train=_shards(_of(jobs, "train")),
        held_out=_shards(jobs["held-out"]),
        test=_shards(_of(jobs, TEST)),
        test_stamp=_stamp((), jobs[TEST]) if TEST in jobs else None,
        classes=source.classes,
        stored_order=source.stored_order,
        only_split=source.only_split,
    )
