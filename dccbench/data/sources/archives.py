"""Read a few named files from a small archive or its unpacked folder. Nothing is written to disk."""

import lzma
import tarfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath

from dccbench.data.sources.names import is_stray
from dccbench.data.sources.shards import damaged_shard
from dccbench.errors import InputError, one_line

MAX_BYTES = 2**29
MAX_MEMBERS = 1_000
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def read_named(path: Path, names: Collection[str]) -> dict[str, bytes]:
    """Return the contents of those files that are there, by base name."""
    if path.is_dir():
        files = [path / name for name in names if (path / name).is_file()]
        _check_limits(path, sum(file.stat().st_size for file in files), len(files))
        return {file.name: file.read_bytes() for file in files}
    with _opened(path) as archive:
        return _read_members(path, archive, names)


def member_names(path: Path) -> Iterator[str]:
    """Yield the names of an archive's first files, as far as the limits reach."""
    with _opened(path) as archive:
        for member in islice(archive, MAX_MEMBERS):
            if member.isfile() and not is_stray(member.name):
                yield member.name
            if member.offset_data + member.size > MAX_BYTES:
                return


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    with path.open("rb") as stream:
        try:
            with tarfile.open(fileobj=stream) as archive:
                yield archive
        except (tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise damaged_shard(path, "a whole tar archive", one_line(error).rstrip(":")) from None


def _read_members(path: Path, archive: tarfile.TarFile, names: Collection[str]) -> dict[str, bytes]:
    found, total_bytes = {}, 0
    for count, member in enumerate(archive, 1):
        total_bytes += member.size
        _check_limits(path, total_bytes, count)
        name = PurePosixPath(member.name).name
        wanted = member.isfile() and name in names and not is_stray(member.name)
        if wanted and (file := archive.extractfile(member)):
            found[name] = file.read()
    # gzip compares its checksum only on reaching the end, which tarfile stops short of.
    archive.fileobj.read(2**20)
    return found


def _check_limits(path: Path, total_bytes: int, file_count: int) -> None:
    if total_bytes > MAX_BYTES or file_count > MAX_MEMBERS:
        raise InputError(
            f"{path}: over the limit of {MAX_BYTES >> 20} MiB and {MAX_MEMBERS:,} files for CIFAR or a "
            "devkit. For other data, point --data at the folder that holds every split, unpacked."
        )
