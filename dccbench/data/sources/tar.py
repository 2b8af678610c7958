"""Find where the files in an uncompressed tar lie, so that they can be read in place.

The standard library's reader takes over ten times as long for each header, and ImageNet has millions.
"""

import logging
import os
import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dccbench.data.cache import Arrays, cached, file_stamp
from dccbench.data.sources.names import is_stray
from dccbench.data.sources.ranges import RangeSplit
from dccbench.data.sources.shards import damaged_shard
from dccbench.errors import InputError

log = logging.getLogger(__name__)

BLOCK = 512
_END = bytes(BLOCK)
_MAX_EXTENDED_HEADER_BYTES = 2**20
# tar pads its end with zeros to a whole record, which is 10 KiB by default.
_MAX_PADDING_BYTES = 2**22
_SLOW_TO_INDEX_BYTES = 2**30
_PAX_RECORD = re.compile(rb"^[0-9]+ (path|size)=(.*)$", re.MULTILINE)

# An image's offset, its size, and its class or anything else that leads to its label.
Entry = tuple[int, int, str]


class TarSplit(RangeSplit):
    def where(self, index: int) -> str:
        number, offset, _ = self._ranges[index].tolist()
        with suppress(OSError):
            name = self._files.read(number, offset - BLOCK, 100).partition(b"\0")[0]
            return f"{self._files.paths[number]}, {name.decode(errors='replace')}"
        return super().where(index)


class Tar:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def files(self, start: int = 0, length: int | None = None) -> Iterator[tuple[str, int, int]]:
        """Yield each file's name, offset and size, leaving out strays. The arguments select an inner tar."""
        end = os.fstat(self._descriptor).st_size if length is None else start + length
        offset = start
        extended: dict[bytes, bytes] = {}
        while (header := self.read(offset, BLOCK)) != _END:
            offset += BLOCK
            if offset > end:
                raise self._damaged("it is cut short")
            size, kind = self._size(header, extended, offset), header[156:157]
            if offset + size > end:
                raise self._damaged("it is cut short")
            if kind in b"xL":  # pax's and GNU's ways to give the next entry a long name
                content = self.read(offset, min(size, _MAX_EXTENDED_HEADER_BYTES))
                extended |= dict(_PAX_RECORD.findall(content)) if kind == b"x" else {b"path": content}
            else:
                name = _name(header, extended)
                extended = {}
                if kind not in b"5gK" and not is_stray(name):
                    if kind not in b"0\x007":
                        raise InputError(
                            f"{self.path}, {name}: is a link or a special file. "
                            "Make the tar again with --dereference --hard-dereference."
                        )
                    yield name, offset, size
            offset += -(-size // BLOCK) * BLOCK
        # Zeros also fill the gaps in an unfinished download, and part two tars that were joined with cat.
        if end - offset > _MAX_PADDING_BYTES or self.read(offset, max(0, end - offset)).strip(b"\0"):
            raise self._damaged(f"it goes on after an end mark at byte {offset:,}")

    def _size(self, header: bytes, extended: dict[bytes, bytes], offset: int) -> int:
        with suppress(ValueError):
            # Adler-32's low half is a quick sum of bytes, plus one. The checksum field counts as spaces.
            byte_sum = (zlib.adler32(header[:148] + b"        " + header[156:]) & 0xFFFF) - 1
            if (int(header[148:156].strip(b" \0"), 8) - byte_sum) % 65521 == 0:
                if b"size" in extended:
                    size = int(extended[b"size"])
                elif header[124] == 0x80:  # GNU's form for 8 GiB and over
                    size = int.from_bytes(header[125:136], "big")
                else:
                    size = int(header[124:136].strip(b" \0") or b"0", 8)
                if size >= 0:
                    return size
        raise self._damaged(f"no valid header at byte {offset - BLOCK:,}")

    def _damaged(self, cause: str) -> InputError:
        return damaged_shard(self.path, "a whole, uncompressed tar file", cause)


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    name = extended.get(b"path", header[:100]).partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0" and b"path" not in extended:
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name.decode(errors="replace")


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
                for offset, size, text in entries(Tar(file, stream.fileno())):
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
