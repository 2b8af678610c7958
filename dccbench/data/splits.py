"""What every source gives: labelled images with random access."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from dccbench.errors import InputError

# In order of preference: where both exist, as in ImageNet, `test` has no labels.
HELD_OUT_NAMES = ("val", "validation", "valid", "test")


class Split(ABC):
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def image(self, index: int) -> Image.Image:
        """Return one image in RGB."""


class DecodedSplit(Split):
    """Images of one size, held as pixels (N, H, W, 3)."""

    def __init__(self, pixels: NDArray[np.uint8], labels: NDArray[np.int64]) -> None:
        self.pixels = pixels
        self.labels = labels

    def image(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])


class EncodedSplit(Split):
    """Image files, decoded when they are read."""

    @abstractmethod
    def encoded(self, index: int) -> bytes: ...

    @abstractmethod
    def encoded_sizes(self) -> NDArray[np.int64]: ...

    @abstractmethod
    def where(self, index: int) -> str:
        """Name the file, and the row if there is one, for an error message."""

    def image(self, index: int) -> Image.Image:
        try:
            return Image.open(io.BytesIO(self.encoded(index))).convert("RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            cause = "not a known image format" if isinstance(error, UnidentifiedImageError) else error
            raise InputError(
                f"{self.where(index)}: cannot be read ({cause}). Replace or remove it."
            ) from None


@dataclass(frozen=True)
class Source:
    layout: str
    classes: tuple[str, ...]
    train: Split
    held_out: Split


def held_out_name(root: Path, split_names: Iterable[str]) -> str:
    """Choose the held-out split among lower-case names, checking that a training split is there too."""
    found = set(split_names)
    if "train" not in found:
        raise InputError(f"{root}: has no train split. Point --data at the folder that holds train and val.")
    for name in HELD_OUT_NAMES:
        if name in found:
            return name
    raise InputError(f"{root}: has no held-out split. Add one named val, validation or test.")


def is_stray(name: str) -> bool:
    """Whether a file or folder was left by an operating system or an editor."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")
