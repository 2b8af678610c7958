"""Find where the files in an uncompressed tar lie, so that they can be read in place."""

import logging
import os
import tarfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dccbench.data.cache import Arrays, cached, file_stamp
from dccbench.data.sources.names import is_stray
from dccbench.data.sources.ranges import RangeSplit
from dccbench.data.sources.shards import damaged_shard
from dccbench.errors import InputError

log = logging.getLogger(__name__)

# tar pads its end with zeros to a whole record, which is 10 KiB by default.
_MAX_PADDING_BYTES = 2**22
_SLOW_TO_INDEX_BYTES = 2**30

# An image's offset, its size, and its class or anything else that leads to its label.
Entry = tuple[int, int, str]


class TarSplit(RangeSplit):
    def where(self, index: int) -> str:
        number, offset, _ = self._ranges[index].tolist()
        with suppress(OSError):
            name = self._files.read(number, offset - tarfile.BLOCKSIZE, 100).partition(b"\0")[0]
            return f"{self._files.paths[number]}, {name.decode(errors='replace')}"
        return super().where(index)


class Tar:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self.path, self._stream = path, stream

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._stream.fileno(), size, offset)

    def files(self, start: int = 0, length: int | None = None) -> Iterator[tuple[str, int, int]]:
        """Yield each file's name, offset and size, leaving out strays. The arguments select an inner tar."""
        end = self.path.stat().st_size if length is None else start + length
        self._stream.seek(start)
        try:
            archive = tarfile.TarFile(fileobj=self._stream, encoding="utf-8", errors="replace")
            for member in archive:
                if not 0 <= member.size <= end - member.offset_data:
                    raise tarfile.ReadError("it is cut short")
                if member.isdir() or is_stray(member.name):
                    continue
                if not member.isfile() or member.issparse():
                    raise InputError(
                        f"{self.path}, {member.name}: is a link or a special file. "
                        "Make the tar again with --dereference --hard-dereference."
                    )
                yield member.name, member.offset_data, member.size
            self._check_end(archive.offset, end)
        except tarfile.TarError as error:
            raise damaged_shard(self.path, "a whole, uncompressed tar file", str(error)) from None

    def _check_end(self, offset: int, end: int) -> None:
        """tarfile takes a missing or damaged header for the end, and says nothing."""
        if end - offset < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it is cut short")
        if any(self.read(offset, tarfile.BLOCKSIZE)):
            raise tarfile.ReadError(f"no valid header at byte {offset:,}")
        # Zeros also fill the gaps in an unfinished download, and part two tars that were joined with cat.
        if end - offset > _MAX_PADDING_BYTES or self.read(offset, end - offset).strip(b"\0"):
            raise tarfile.ReadError(f"it goes on after an end mark at byte {offset:,}")


def index_tars(
    kind: str, files: Sequence[Path], entries: Callable[[Tar], Iterable[Entry]]
) -> tuple[TarSplit, list[str]]:
    """Return the images in `files`, with labels that index the list of texts that `entries` gave."""

    def build() -> Arrays:
        if sum(file.stat().st_size for file in files) > _SLOW_TO_INDEX_BYTES:
            log.info(
                "Indexing %s. Later runs reuse the index.", files[0] if len(files) == 1 else files[0].parent
            )
        ranges, labels = array("q"), array("q")
        label_of: dict[str, int] = {}
        for number, file in enumerate(files):
            before = len(labels)
            with file.open("rb") as stream:
                for offset, size, text in entries(Tar(file, stream)):
                    ranges.extend((number, offset, size))
                    labels.append(label_of.setdefault(text, len(label_of)))
            if len(labels) == before:
                raise InputError(f"{file}: holds no images. If it holds other data, unpack it.")
        return {
            "ranges": np.frombuffer(ranges, np.int64).reshape(-1, 3),
            "labels": np.frombuffer(labels, np.int64),
            "texts": np.array(list(label_of)),
        }

    found = cached(kind, file_stamp(files), build)
    return TarSplit(files, found["ranges"], found["labels"]), found["texts"].tolist()
