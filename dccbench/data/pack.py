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
from dccbench.data.dataset import open_source
from dccbench.data.flaws import unused_splits
from dccbench.data.sources.names import TEST, is_stray
from dccbench.data.sources.packed import (
    MANIFEST,
    SCHEMA,
    STORED_ORDER,
    TEST_SPLIT,
    UNFINISHED,
    Manifest,
    Shard,
    SpareTest,
    StoredOrder,
    read_manifest,
    read_spare_test,
    shard_path,
)
from dccbench.data.splits import DecodedSplit, EncodedSplit, Source, Split
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.atomic import PARTIAL_SUFFIX, write_atomically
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
    if finished := _finished(out, source, jobs):
        if not (out / STORED_ORDER).exists():
            with suppress(OSError):  # the first release wrote none, and its packs may be read-only by now
                _write_stored_order(out / STORED_ORDER, source.stored_order)
        return finished
    out.mkdir(parents=True, exist_ok=True)
    with lock.hold(out / UNFINISHED) as acquired:
        if not acquired:
            raise InputError(f"{out}: another process is packing into it. Wait for that one.")
        # That process may have ended since the look above.
        if not (manifest := _finished(out, source, jobs)):
            _write_shards(out, _of(jobs, *jobs), short_side, workers, on_progress)
            _write_stored_order(out / STORED_ORDER, source.stored_order)
            _write_spare_test(out / TEST_SPLIT, _of(jobs, TEST))
            manifest = _manifest(source, jobs, short_side)
            write_atomically(out / MANIFEST, manifest.model_dump_json(indent=1) + "\n")
        (out / UNFINISHED).unlink(missing_ok=True)
    return manifest


def _spare_test(location: str, source: Source) -> dict[str, Split]:
    """Only a search needs it, so the rest is worth packing without it."""
    try:
        return {TEST: open_source(location, test=True).held_out} if source.has_spare_test else {}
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
    for number, start in enumerate(range(0, len(split), SHARD_IMAGES)):
        rows = slice(start, start + SHARD_IMAGES)
        content = hashlib.sha256(split.labels[rows].tobytes())
        if isinstance(split, EncodedSplit):
            content.update(split.stamp(rows).encode())
        elif isinstance(split, DecodedSplit):
            content.update(split.pixels[rows].tobytes())
        stamp = digest([content.hexdigest(), short_side])
        yield _Job(shard_path(out, name, number), split, range(len(split))[rows], stamp)


def _of(jobs: dict[str, list[_Job]], *splits: str) -> list[_Job]:
    return [job for name in splits for job in jobs.get(name, [])]


def _stamp(classes: tuple[str, ...], jobs: list[_Job]) -> str:
    return digest([classes, [job.stamp for job in jobs]])


def _finished(out: Path, source: Source, jobs: dict[str, list[_Job]]) -> Manifest | None:
    if not (out / MANIFEST).exists():
        return None
    manifest, spare = read_manifest(out), read_spare_test(out)
    same_classes = standard_names(manifest.classes) == source.classes
    same_images = manifest.source_stamp == _stamp(manifest.classes, _of(jobs, *source.splits))
    if not (same_classes and same_images) or (spare and spare.source_stamp != _stamp((), _of(jobs, TEST))):
        # Jobs may be reading it, so it is never replaced.
        raise InputError(f"{out}: holds a pack of other data or another size. Remove it, or change --out.")
    whole = all(map(_is_written, _of(jobs, *jobs))) and bool(spare) == (TEST in jobs)
    return manifest if whole else None


def _is_written(job: _Job) -> bool:
    try:
        with pa.OSFile(os.fsencode(job.path)) as file:
            metadata = pa.ipc.open_file(file).schema.metadata or {}
    except (OSError, pa.ArrowException):
        return False
    return bool(metadata.get(_STAMP_KEY) == job.stamp.encode())


def _write_shards(
    out: Path, jobs: list[_Job], short_side: int | None, workers: int, on_progress: OnProgress
) -> None:
    left_over = {*out.glob("*-[0-9]*.arrow"), *out.glob(f".*{PARTIAL_SUFFIX}")} - {job.path for job in jobs}
    for path in left_over:
        path.unlink()
    total = sum(len(job.rows) for job in jobs)
    to_write = [job for job in jobs if not _is_written(job)]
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
    if content is None:
        lossless = io.BytesIO()
        image.save(lossless, "PNG")
        return lossless.getvalue()
    return content


def _write_stored_order(path: Path, classes: tuple[str, ...] | None) -> None:
    if classes:
        write_atomically(path, StoredOrder(classes=classes).model_dump_json(indent=1) + "\n")
    else:
        path.unlink(missing_ok=True)  # an interrupted pack of other data may have left one


def _write_spare_test(path: Path, jobs: list[_Job]) -> None:
    if jobs:
        spare = SpareTest(source_stamp=_stamp((), jobs), shards=_shards(jobs))
        write_atomically(path, spare.model_dump_json(indent=1) + "\n")
    else:
        path.unlink(missing_ok=True)


def _shards(jobs: list[_Job]) -> tuple[Shard, ...]:
    return tuple(Shard(images=len(job.rows), bytes=job.path.stat().st_size) for job in jobs)


def _manifest(source: Source, jobs: dict[str, list[_Job]], short_side: int | None) -> Manifest:
    return Manifest(
        resized_to=min(filter(None, (short_side, source.resized_to)), default=None),
        source_stamp=_stamp(source.classes, _of(jobs, *source.splits)),
        train=_shards(_of(jobs, "train")),
        held_out=_shards(jobs["held-out"]),
        classes=source.classes,
    )
