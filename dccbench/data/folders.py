"""Class folders: ROOT/train/CLASS/image and ROOT/val/CLASS/image."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dccbench.data.splits import HELD_OUT_NAMES, EncodedSplit, Source, held_out_name, is_stray
from dccbench.errors import InputError

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)


class FolderSplit(EncodedSplit):
    def __init__(self, folder: Path, classes: tuple[str, ...]) -> None:
        label_of = {name: label for label, name in enumerate(classes)}
        paths: list[bytes] = []
        labels: list[int] = []
        for name in _class_names(folder):
            if name not in label_of:
                raise InputError(f"{folder / name}: the train split has no such class. Rename or remove it.")
            found = sorted(_images_under(str(folder / name)))
            paths += map(os.fsencode, found)
            labels += [label_of[name]] * len(found)
        if not paths:
            raise InputError(f"{folder}: its class folders hold no images. Put the image files in them.")
        # One array, because forked workers would each copy a list of a million strings.
        self._paths = np.array(paths)
        self.labels = np.array(labels, dtype=np.int64)

    def where(self, index: int) -> str:
        return os.fsdecode(self._paths[index])

    def encoded(self, index: int) -> bytes:
        return Path(self.where(index)).read_bytes()

    def encoded_sizes(self) -> NDArray[np.int64]:
        return np.array([os.stat(path).st_size for path in self._paths], dtype=np.int64)  # noqa: PTH116


def split_folders(root: Path) -> dict[str, Path]:
    known = ("train", *HELD_OUT_NAMES)
    return {
        path.name.lower(): path for path in root.iterdir() if path.name.lower() in known and path.is_dir()
    }


def open_folders(root: Path) -> Source:
    folders = split_folders(root)
    held_out = folders[held_out_name(root, folders)]
    classes = _class_names(folders["train"])
    train = FolderSplit(folders["train"], classes)
    for label in np.flatnonzero(np.bincount(train.labels, minlength=len(classes)) == 0):
        raise InputError(f"{folders['train'] / classes[label]}: holds no images. Fill it or remove it.")
    return Source("folders", classes, train, FolderSplit(held_out, classes))


def _class_names(folder: Path) -> tuple[str, ...]:
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir() and not is_stray(entry.name))
    if not names:
        raise InputError(
            f"{folder}: has no class folders, so no labels. Put each class's images in a folder."
        )
    return tuple(names)


def _images_under(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_stray(entry.name):
                continue
            if entry.is_dir():
                yield from _images_under(entry.path)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                yield entry.path
