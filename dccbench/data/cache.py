"""Keep what is slow to work out about a source in the user's cache folder, never beside the data."""

import io
import logging
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dccbench.records.atomic import write_atomically
from dccbench.records.folder import cache_folder
from dccbench.spec.files import digest

log = logging.getLogger(__name__)

INDEX_VERSION = 3
# A smaller split is as quick to index again.
MIN_ROWS = 1_000
# Each job's staged copy has a path of its own, and so an index of its own.
MAX_FILES = 32

Arrays = dict[str, NDArray[Any]]


def index_folder() -> Path:
    return cache_folder() / f"index-v{INDEX_VERSION}"


def file_stamp(files: Iterable[Path]) -> str:
    """The change time is included because tools such as rsync put the old modification time back."""
    states = ((file, file.stat()) for file in files)
    return digest([[str(file.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns] for file, s in states])


def cached(kind: str, stamp: str, build: Callable[[], Arrays]) -> Arrays:
    """Return `build()`, or what it returned before for the same stamp."""
    path = index_folder() / f"{kind}-{stamp[:32]}.npz"
    # Missing or damaged: the zip's checksums show the second.
    unusable = suppress(OSError, EOFError, ValueError, zipfile.BadZipFile)
    with unusable, path.open("rb") as file, np.load(file) as stored:
        return dict(stored)
    arrays = build()
    if max(array.size for array in arrays.values()) >= MIN_ROWS:
        try:
            _store(path, arrays)
        except OSError as error:
            log.warning(
                "%s: %s, so the data will be indexed each time. Set XDG_CACHE_HOME to a writable folder.",
                path.parent,
                error.strerror,
            )
    return arrays


def _store(path: Path, arrays: dict[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue(), durable=False)
    with suppress(FileNotFoundError):  # another rank is clearing up too
        for old in sorted(path.parent.glob("*.npz"), key=lambda file: file.stat().st_mtime)[:-MAX_FILES]:
            old.unlink()
