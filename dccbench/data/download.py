"""Fetch a data set's own archive, and keep it only if its checksum is right."""

import hashlib
import http.client
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dccbench.errors import InputError, one_line
from dccbench.records.atomic import write_atomically
from dccbench.records.folder import file_sha256

TIMEOUT_S = 60
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Archive:
    url: str
    bytes: int
    sha256: str


ARCHIVES = {
    "cifar100": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        169_001_437,
        "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
    )
}


def download(name: str, folder: Path, mirror: str | None, on_progress: Callable[[int, int], None]) -> Path:
    """Return the archive's path. `on_progress` gets the bytes so far, and the total."""
    if name not in ARCHIVES:
        raise InputError(f"{name!r} cannot be downloaded. Choose from: {', '.join(ARCHIVES)}.")
    archive = ARCHIVES[name]
    target, url = folder / archive.url.rpartition("/")[2], mirror or archive.url
    if target.exists():
        if file_sha256(target) != archive.sha256:
            raise InputError(f"{target}: is already there, with the wrong checksum. Remove it first.")
        return target
    folder.mkdir(parents=True, exist_ok=True)
    content = _fetch(url, archive.bytes, on_progress)
    if hashlib.sha256(content).hexdigest() != archive.sha256:
        raise InputError(f"{url}: gave a file with the wrong checksum. Try again, or give another --url.")
    write_atomically(target, content)
    return target


def _fetch(url: str, size: int, on_progress: Callable[[int, int], None]) -> bytes:
    content = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_S) as response:
            # Anything longer is the wrong file, and need not fill the memory to show it.
            while len(content) <= size and (block := response.read(_BLOCK_BYTES)):
                content += block
                on_progress(len(content), size)
        return bytes(content)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"{url}: the download failed ({one_line(error)}). Try again, or give a mirror with --url."
        ) from None
