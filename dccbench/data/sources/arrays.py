"""Images as NumPy arrays: MedMNIST's .npz, CIFAR-C's .npy files, and the digits of scikit-learn."""

import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dccbench.data.classes import MAX_CLASSES, numbered
from dccbench.data.sources.names import (
    CORRUPTIONS,
    EXTRA_CORRUPTIONS,
    TEST,
    held_out_name,
    is_stray,
    split_named_in,
)
from dccbench.data.sources.parquet import MAX_MEMORY_BYTES
from dccbench.data.sources.shards import damaged_shard
from dccbench.data.splits import DecodedSplit, Source, Wanted
from dccbench.errors import InputError, one_line

DIGITS_HELD_OUT_EVERY = 5
DIGITS_BRIGHTEST = 16
_IMAGES_WORD = re.compile("(?<![a-z])(images?|data|x)(?![a-z])")
# CIFAR-C has one array of labels for all of its files.
_SHARED_LABELS = "labels"


def open_digits() -> Source:
    """Return 1,797 handwritten digits of 8×8 pixels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.rint(digits.images * (255 / DIGITS_BRIGHTEST)).astype(np.uint8)
    whole = _as_split("digits", grey, digits.target)
    held_out = np.arange(len(whole)) % DIGITS_HELD_OUT_EVERY == 0
    train, test = (whole.subset(np.flatnonzero(side)) for side in (~held_out, held_out))
    return Source("digits", numbered(10), train, test, stored_order=numbered(10))


def image_arrays(folder: Path) -> list[Path]:
    """Return the .npy files in a folder that have their labels beside them."""
    files = _npy_files(folder)
    return [file for name, file in files.items() if _labels_name(name, files)]


def open_arrays(path: Path, wanted: Wanted) -> Source:
    """`path` is an .npz file, a folder of .npy files, or one of those files."""
    if path.suffix.lower() == ".npz":
        places = {name.lower(): (path, name) for name in _members(path)}
    else:
        files = _npy_files(path if path.is_dir() else path.parent)
        places = {name: (file, "") for name, file in files.items()}
    pairs = {name: other for name in places if (other := _labels_name(name, places))}
    pairs = {name: other for name, other in pairs.items() if path.is_dir() or places[name][0] == path}
    splits = {split_named_in(name) or "": name for name in pairs}
    if not pairs or len(splits) < len(pairs):
        raise InputError(
            f"{path}: has the arrays {', '.join(list(places)[:9])}. Give one array of images and one of "
            "labels for each split, named as train_images and train_labels are."
        )
    held_out_split, only_split = held_out_name(path, splits, wanted.test)

    def split(name: str) -> DecodedSplit:
        file, member = places[name]
        return _as_split(f"{file}, {member}" if member else str(file), _load(file, member), labels[name])

    labels = {name: _load(*places[other]) for name, other in pairs.items()}
    held_out = split(splits.pop(held_out_split))
    train = split(splits["train"]) if wanted.train and "train" in splits else None
    classes = numbered(1 + max(int(each.labels.max()) for each in (train, held_out) if each))
    return Source(
        "arrays",
        classes,
        train,
        held_out,
        stored_order=classes,
        has_spare_test=TEST in splits and bool((labels[splits[TEST]] >= 0).any()),
        # CIFAR-C's files are test sets, and repeat each picture five times.
        only_split=None if pairs.keys() & {*CORRUPTIONS, *EXTRA_CORRUPTIONS} else only_split,
    )


def _npy_files(folder: Path) -> dict[str, Path]:
    return {file.stem.lower(): file for file in sorted(folder.glob("*.npy")) if not is_stray(file.name)}


def _labels_name(name: str, names: Collection[str]) -> str | None:
    if "label" in name:
        return None
    choices = (*(_IMAGES_WORD.sub(word, name) for word in ("labels", "label", "y")), _SHARED_LABELS)
    return next((choice for choice in choices if choice != name and choice in names), None)


def _members(file: Path) -> list[str]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile as error:
        raise damaged_shard(file, "a whole .npz file", str(error)) from None
    if any(member.file_size > MAX_MEMORY_BYTES for member in members):
        raise InputError(
            f"{file}: has an array of over {MAX_MEMORY_BYTES >> 30} GiB. Save it as image files."
        )
    return [member.filename.removesuffix(".npy") for member in members]


def _load(file: Path, member: str) -> NDArray[Any]:
    try:
        if not member:
            return np.asarray(np.load(file, mmap_mode="c"))
        with np.load(file) as arrays:
            return np.asarray(arrays[member])
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged_shard(file, "an array of numbers", one_line(error)) from None


def _as_split(origin: str, images: NDArray[Any], labels: NDArray[Any]) -> DecodedSplit:
    pixels = images[..., None] if images.ndim == 3 else images
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and pixels.shape[3] > 4:
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or not pixels.size:
        raise InputError(
            f"{origin}: is {images.dtype} of shape {images.shape}. "
            "Give grey or RGB images as uint8, of shape (N, H, W) or (N, H, W, 3)."
        )
    fits = labels.shape in ((len(pixels),), (len(pixels), 1)) and labels.dtype.kind in "biuf"
    if not fits or not np.isin(labels, np.arange(MAX_CLASSES)).all():
        raise InputError(
            f"{origin}: has {len(pixels):,} images, and labels as {labels.dtype} of shape {labels.shape}. "
            "Give each image one class number, counting from 0."
        )
    rgb = np.repeat(pixels, 3, axis=3) if pixels.shape[3] == 1 else pixels
    return DecodedSplit(rgb, labels.reshape(-1).astype(np.int64), origin)
