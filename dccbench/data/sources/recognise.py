"""Tell a data set's layout from its path alone."""

import os
from pathlib import Path

from dccbench.data.sources.archives import ARCHIVE_SUFFIXES
from dccbench.data.sources.cifar import find_cifar, open_cifar
from dccbench.data.sources.folders import KAGGLE_NESTING, open_folders, split_folders
from dccbench.data.sources.ilsvrc import HELD_OUT_TAR, TRAIN_TAR, open_ilsvrc
from dccbench.data.sources.names import HELD_OUT_NAMES, is_image, is_stray, split_named_in
from dccbench.data.sources.packed import MANIFEST, UNFINISHED, open_packed
from dccbench.data.sources.parquet import open_parquet
from dccbench.data.sources.shards import find_shards
from dccbench.data.sources.webdataset import open_webdataset
from dccbench.data.splits import Source
from dccbench.errors import InputError


def open_path(path: Path, with_train: bool) -> Source:
    if not path.exists():
        raise InputError(f"the data {path} does not exist. Point --data at a folder, or use --data digits.")
    root = path.absolute()
    if root.is_dir():
        return _open_folder(root, with_train)
    if root.name.lower().endswith(ARCHIVE_SUFFIXES) and not split_named_in(root.name):
        return open_cifar(root, with_train)
    raise InputError(
        f"{path}: only CIFAR's tar archive is read as one file. "
        "Point --data at the folder that holds every split, unpacking any zip first."
    )


def _open_folder(root: Path, with_train: bool) -> Source:
    if (root / MANIFEST).exists() or (root / UNFINISHED).exists():
        return open_packed(root, with_train)
    for depth in range(len(KAGGLE_NESTING)):
        if (nested := root.joinpath(*KAGGLE_NESTING[depth:])).is_dir():
            return open_folders(nested, split_folders(nested), with_train)

    folders = split_folders(root)
    if root.name.lower() in HELD_OUT_NAMES and not folders.keys() & HELD_OUT_NAMES and _is_one_split(root):
        folders = {root.name.lower(): root}
    has_tars = (root / TRAIN_TAR).exists() or (root / HELD_OUT_TAR).exists()
    # Asked early, so that a million class-folder images are not searched for shards.
    has_images = bool(folders) and not any(map(_holds_shards, folders.values()))
    if has_images and (not has_tars or ("train" in folders and len(folders) > 1)):
        return open_folders(root, folders, with_train)
    if has_tars:
        return open_ilsvrc(root, with_train)
    if cifar := find_cifar(root):
        return open_cifar(cifar, with_train)
    if files := find_shards(root, ".parquet"):
        return open_parquet(root, files, with_train)
    if files := find_shards(root, ".tar"):
        return open_webdataset(root, files, with_train)
    for file in find_shards(root, ".tar.gz")[:1]:
        raise InputError(f"{file}: a compressed tar cannot be read in place. Decompress it with gunzip.")
    raise InputError(
        f"{root}: has no train or val folder, and no parquet, tar or CIFAR files. "
        "Point --data at the folder that holds the splits; docs/data.md shows the layouts."
    )


def _is_one_split(folder: Path) -> bool:
    """CIFAR-100 has a class named train, but a training split would hold class folders of its own."""
    train = split_folders(folder).get("train")
    return train is None or not any(path.is_dir() for path in train.glob("[!.]*"))


def _holds_shards(folder: Path) -> bool:
    """A tar that was left where it was unpacked does not count."""
    found = False
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_stray(entry.name):
                continue
            if entry.is_dir() or is_image(entry.name):
                return False
            found |= entry.name.endswith((".parquet", ".tar", ".tar.gz"))
    return found
