"""What every source gives: labelled images with random access."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dccbench.data.decode import MAX_FILE_BYTES, BadImageError, Decoding, decode
from dccbench.errors import InputError
from dccbench.spec.files import digest

# The most of a format that is read in stored order that is worth reading for any other order.
MAX_SEQUENTIAL_BYTES = 2**30

# Data that came with no held-out split: a training split alone, or images of no named split.
OnlySplit = Literal["train", "unnamed"]


class Split(ABC):
    labels: NDArray[np.int64]
    decoding = Decoding()

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def image(self, index: int) -> Image.Image:
        """Return one image in RGB."""

    @abstractmethod
    def subset(self, rows: NDArray[np.int64]) -> "Split":
        """Return these images, in this order."""

    def where(self, index: int) -> str:
        """Name the file, and the place in it, for an error message."""
        return f"image {index}"

    def relabelled(self, new_labels: NDArray[np.int64]) -> Self:
        """Return the same images, with each label `n` replaced by `new_labels[n]`."""
        other = copy.copy(self)
        other.labels = new_labels[self.labels]
        return other

    def decoded_as(self, decoding: Decoding) -> Self:
        other = copy.copy(self)
        other.decoding = decoding
        return other


class DecodedSplit(Split):
    """Images of one size, held as pixels (N, H, W, 3)."""

    def __init__(self, pixels: NDArray[np.uint8], labels: NDArray[np.int64], origin: str = "") -> None:
        self.pixels = pixels
        self.labels = labels
        self._origin = origin

    def image(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def subset(self, rows: NDArray[np.int64]) -> "DecodedSplit":
        return DecodedSplit(self.pixels[rows], self.labels[rows]).decoded_as(self.decoding)

    def where(self, index: int) -> str:
        return f"{self._origin}, image {index}" if self._origin else super().where(index)


class EncodedSplit(Split):
    """Image files, decoded when they are read."""

    # Where the format is quick to read only in stored order: the memory that any other order takes.
    sequential_bytes = 0

    @abstractmethod
    def encoded(self, index: int) -> bytes: ...

    @abstractmethod
    def encoded_sizes(self) -> NDArray[np.int64]: ...

    @abstractmethod
    def stamp(self, rows: slice) -> str:
        """Return a digest that changes when these rows' files do, without reading the images."""

    def subset(self, rows: NDArray[np.int64]) -> "EncodedSplit":
        return _Subset(self, rows)

    def with_random_access(self) -> "EncodedSplit":
        return self

    def sample(self, most: int) -> Iterator[bytes]:
        """Yield evenly spaced files; or the first ones, where that would read gigabytes."""
        step = 1 if self.sequential_bytes > MAX_SEQUENTIAL_BYTES else -(-len(self) // most)
        for index in range(0, len(self), step)[:most]:
            with suppress(InputError):  # whatever needs this image says what is wrong with it
                yield self.encoded(index)

    def image(self, index: int) -> Image.Image:
        return self.decode(index, self.encoded(index))

    def decode(self, index: int, content: bytes) -> Image.Image:
        try:
            return decode(content, self.decoding)
        except BadImageError as cause:
            raise self.unreadable(index, cause) from None

    def unreadable(self, index: int, cause: object) -> InputError:
        return InputError(f"{self.where(index)}: cannot be read ({cause}). Replace or remove it.")

    def check_file_size(self, index: int, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise self.unreadable(index, f"over the limit of {MAX_FILE_BYTES >> 20} MiB")


class _Subset(EncodedSplit):
    def __init__(self, stored: EncodedSplit, order: NDArray[np.int64]) -> None:
        self._stored, self._order = stored, order
        self.labels, self.decoding = stored.labels[order], stored.decoding
        self.sequential_bytes = stored.sequential_bytes

    def with_random_access(self) -> "_Subset":
        other = copy.copy(self)
        other._stored, other.sequential_bytes = self._stored.with_random_access(), 0
        return other

    def encoded(self, index: int) -> bytes:
        return self._stored.encoded(int(self._order[index]))

    def encoded_sizes(self) -> NDArray[np.int64]:
        return self._stored.encoded_sizes()[self._order]

    def stamp(self, rows: slice) -> str:
        return digest(
            [self._stored.stamp(slice(None)), hashlib.sha256(self._order[rows].tobytes()).hexdigest()]
        )

    def where(self, index: int) -> str:
        return self._stored.where(int(self._order[index]))


class Wanted(NamedTuple):
    """Which splits to open. With `test`, a test split is the held-out one even beside a validation split."""

    train: bool
    test: bool


@dataclass(frozen=True)
class Source:
    """`train` is None where the data has none, or where it was not asked for.

    `stored_order[n]` names the class that the data's own files number `n`, spelt as in `classes`. It keeps
    a class that `classes` drops for having no training image. It is None where the files hold no numbers.
    `unused` has the folder, or the first shard, of each labelled split that is neither of the two.
    `has_spare_test` says that the held-out split is a validation split, with a labelled test split beside it.
    With `only_split`, `held_out` has every image, until `dataset.divided` leaves it `held_out_share` of them.
    """

    layout: str
    classes: tuple[str, ...]
    train: Split | None
    held_out: Split
    resized_to: int | None = None
    stored_order: tuple[str, ...] | None = None
    unused: tuple[Path, ...] = ()
    has_spare_test: bool = False
    only_split: OnlySplit | None = None
    held_out_share: float | None = None

    @property
    def splits(self) -> dict[str, Split]:
        return ({} if self.train is None else {"train": self.train}) | {"held-out": self.held_out}

    def with_each_split(self, change: Callable[[Split], Split]) -> Self:
        train = None if self.train is None else change(self.train)
        return replace(self, train=train, held_out=change(self.held_out))
