"""Tell a data set's layout from its path alone."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dccbench.data.classes import WORDNET_ID
from dccbench.data.sources import advice
from dccbench.data.sources.archives import ARCHIVE_SUFFIXES
from dccbench.data.sources.arrays import image_arrays, open_arrays
from dccbench.data.sources.arrow import open_arrow
from dccbench.data.sources.cifar import find_cifar, open_cifar
from dccbench.data.sources.folders import open_folders, open_listed, split_folders
from dccbench.data.sources.imagenet import HELD_OUT_TAR, TRAIN_TAR, open_ilsvrc
from dccbench.data.sources.listing import KAGGLE_NESTING, class_folders, holds_images, is_flat, is_labelled
from dccbench.data.sources.metadata import find_metadata
from dccbench.data.sources.names import (
    CORRUPTIONS,
    HELD_OUT_NAMES,
    is_image,
    is_stray,
    resembles_split,
    split_named_in,
)
from dccbench.data.sources.packed import MANIFEST, UNFINISHED, open_packed, shard_path
from dccbench.data.sources.parquet import open_parquet
from dccbench.data.sources.shards import find_shards
from dccbench.data.sources.split_tables import check_tables_agree, find_tables, list_tables
from dccbench.data.sources.webdataset import open_webdataset
from dccbench.data.splits import Source, Wanted
from dccbench.errors import InputError

log = logging.getLogger(__name__)

# ImageNet-C unpacks as noise/shot_noise/3/CLASS.
_MAX_PART_DEPTH = 3
# Folders that only store images, as beside `annotations`, or as in HAM10000_images_part_1.
_STORE = re.compile(r"images|.*(images|imgs)[\W_]*(part[\W_]*)?[0-9]+", re.IGNORECASE)


def open_path(path: Path, wanted: Wanted) -> Source:
    if not path.exists():
        raise InputError(f"the data {path} does not exist. Point --data at a folder, or use --data digits.")
    root = path.absolute()
    if root.is_dir():
        return _open_folder(root, wanted)
    if root.suffix.lower() in (".npz", ".npy"):
        return open_arrays(root, wanted)
    is_archive = root.name.lower().endswith(ARCHIVE_SUFFIXES)
    if is_archive and not split_named_in(root.name) and advice.holds_cifar(root):
        return open_cifar(root, wanted.train)
    raise advice.about_file(root)


def find_parts(root: Path) -> list[Path]:
    """Return the test sets in a folder of corruptions, as ImageNet-C and CIFAR-C come, or else none."""
    if not root.is_dir():
        return []
    parts = [file for file in image_arrays(root) if not split_named_in(file.stem)]
    if not parts and not _holds_classes(root):
        parts = list(_class_sets(root, _MAX_PART_DEPTH))
        if len({tuple(class_folders(part)) for part in parts}) > 1:
            return []
    corruptions = [(part if part.is_file() else part.parent).stem.lower() for part in parts]
    if set(corruptions) > set(CORRUPTIONS):
        log.info("As in the papers, the mean is over the %d standard corruptions.", len(CORRUPTIONS))
        return [part for part, name in zip(parts, corruptions, strict=True) if name in CORRUPTIONS]
    return parts if len(parts) > 1 else []


def _class_sets(folder: Path, depth: int) -> Iterator[Path]:
    names = class_folders(folder)
    if depth and not any(map(resembles_split, names)):
        for name in names:
            yield from (
                [folder / name] if _holds_classes(folder / name) else _class_sets(folder / name, depth - 1)
            )


def _open_folder(root: Path, wanted: Wanted) -> Source:
    if any(path.exists() for path in (root / MANIFEST, root / UNFINISHED, shard_path(root, "held-out", 0))):
        return open_packed(root, wanted)
    for depth in range(len(KAGGLE_NESTING)):
        if (nested := root.joinpath(*KAGGLE_NESTING[depth:])).is_dir() and (folders := split_folders(nested)):
            return open_folders(nested, folders, wanted)

    folders = split_folders(root)
    if root.name.lower() in HELD_OUT_NAMES and not folders.keys() & HELD_OUT_NAMES and _is_one_split(root):
        folders = {root.name.lower(): root}
    elif _are_classes(root, folders):
        folders = {}
    has_tars = (root / TRAIN_TAR).exists() or (root / HELD_OUT_TAR).exists()
    # Asked early, so that a million class-folder images are not searched for shards.
    has_images = bool(folders) and not any(map(_holds_shards, folders.values()))
    if has_images and (not has_tars or ("train" in folders and len(folders) > 1)):
        return open_folders(root, folders, wanted)
    if "train" in folders and not (root / HELD_OUT_TAR).exists():
        _check_no_class_tars(folders["train"])
    if has_tars:
        return open_ilsvrc(root, wanted.train)
    if cifar := find_cifar(root):
        return open_cifar(cifar, wanted.train)
    for suffix, open_shards in (
        (".parquet", open_parquet),
        (".tar", open_webdataset),
        (".arrow", open_arrow),
    ):
        if files := find_shards(root, suffix):
            return open_shards(root, files, wanted)
    return _open_without_splits(root, wanted)


def _open_without_splits(root: Path, wanted: Wanted) -> Source:
    is_listed = is_flat(root) and (find_metadata(root) or (holds_images(root) and is_labelled(root)))
    has_labels = is_listed or _holds_classes(root)
    if has_labels and root.name.lower() == "train":
        raise InputError(
            f"{root}: has no train or val folder, and is itself a training split, which is never scored. "
            "Point --data at the folder above."
        )
    if (not has_labels or "train" in find_tables(root).values()) and (listed := list_tables(root)):
        return open_listed(root, listed, wanted)
    if has_labels:
        if not is_listed:
            check_tables_agree(root)
        return open_folders(root, {"": root}, wanted)
    if parts := find_parts(root):
        raise InputError(
            f"{root}: holds {len(parts)} test sets, which only eval takes together. "
            f"Point --data at one data set, such as {parts[0]}."
        )
    if arrays := ([root] if image_arrays(root) else find_shards(root, ".npz")):
        if len(arrays) > 1:
            raise InputError(
                f"{root}: holds {len(arrays)} .npz files. Point --data at one, such as {arrays[0]}."
            )
        return open_arrays(arrays[0], wanted)
    inner = class_folders(root)
    # Unpacking adds a folder. One that may be a training split must not be scored.
    if len(inner) == 1 and not (resembles_split(inner[0]) and "train" in inner[0].lower()):
        return _open_folder(root / inner[0], wanted)
    raise advice.about_folder(root)


def _is_one_split(folder: Path) -> bool:
    """CIFAR-100 has a class named train, but a training split would hold class folders of its own."""
    train = split_folders(folder).get("train")
    return train is None or not any(path.is_dir() for path in train.glob("[!.]*"))


def _are_classes(root: Path, folders: dict[str, Path]) -> bool:
    """Whether the one folder with a split's name is a class among others."""
    return len(folders) == 1 and not any(map(is_labelled, folders.values())) and _holds_classes(root)


def _holds_classes(root: Path) -> bool:
    """Most classes must hold images themselves, or a folder of data sets would pass for one."""
    names = class_folders(root)
    classes = [name for name in names if not resembles_split(name) and holds_images(root / name)]
    return bool(classes) and 2 * len(classes) >= len(names) and not any(map(_STORE.fullmatch, names))


def _holds_shards(folder: Path) -> bool:
    """A tar that was left where it was unpacked does not count."""
    found = False
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_stray(entry.name):
                continue
            if entry.is_dir() or is_image(entry.name):
                return False
            found |= entry.name.endswith((".parquet", ".arrow", ".tar", ".tar.gz"))
    return found


def _check_no_class_tars(train: Path) -> None:
    for file in sorted(train.glob("n*.tar"))[:1]:
        if WORDNET_ID.fullmatch(file.stem):
            raise InputError(f"{file}: is a class's tar. Unpack each into a folder of its name, beside it.")
