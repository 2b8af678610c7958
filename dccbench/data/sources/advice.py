"""Say how to get from something that is not read to something that is."""

from pathlib import Path

from dccbench.data.sources.archives import ARCHIVE_SUFFIXES, member_names
from dccbench.data.sources.cifar import CIFAR_FILES
from dccbench.data.sources.imagenet import HELD_OUT_TAR, TRAIN_TAR
from dccbench.data.sources.listing import class_folders, holds_images, is_flat, unlabelled
from dccbench.data.sources.metadata import METADATA_FILES
from dccbench.data.sources.names import is_image, resembles_split
from dccbench.data.sources.packed import MANIFEST
from dccbench.data.sources.shards import find_shards
from dccbench.errors import InputError

_PARTS_OF_A_FOLDER = (".parquet", ".arrow", "dataset_dict.json", MANIFEST, TRAIN_TAR, HELD_OUT_TAR)
_DECOMPRESSORS = {".gz": "gunzip", ".tgz": "gunzip", ".bz2": "bunzip2", ".xz": "unxz"}
_AS_FOLDERS = "write the images as train/CLASS/… and val/CLASS/…, or in another layout of docs/data.md."


def holds_cifar(archive: Path) -> bool:
    return any(name.rpartition("/")[2] in CIFAR_FILES for name in member_names(archive))


def about_file(file: Path) -> InputError:
    name = file.name.lower()
    if file.name.endswith((*_PARTS_OF_A_FOLDER, *METADATA_FILES)):
        return InputError(
            f"{file}: is one part of a data set. Point --data at the folder that holds them all."
        )
    if name.endswith(".zip"):
        return _unpack(file, "unzip")
    if not name.endswith(ARCHIVE_SUFFIXES):
        return InputError(f"{file}: this kind of file is not read as a data set. To use it, {_AS_FOLDERS}")
    if not _holds_samples(file):
        return _unpack(file, "tar -xf")
    if tool := _DECOMPRESSORS.get(file.suffix.lower()):
        return InputError(
            f"{file}: compressed shards cannot be read in place. Decompress each with {tool}, "
            "and point --data at the folder that holds them all."
        )
    return InputError(f"{file}: is one shard. Point --data at the folder that holds them all.")


def about_folder(root: Path) -> InputError:
    for file in find_shards(root, (*ARCHIVE_SUFFIXES, ".zip"))[:1]:
        if file.name.endswith(ARCHIVE_SUFFIXES) and holds_cifar(file):
            return InputError(f"{file}: is CIFAR's archive under another name. Point --data at this file.")
        return about_file(file)
    if splits := [name for name in class_folders(root) if resembles_split(name)]:
        return InputError(f"{root}: has {' and '.join(splits[:3])}. Name the splits' folders train and val.")
    if is_flat(root) and holds_images(root):
        return unlabelled(root)
    return InputError(
        f"{root}: has no train or val folder, no class folders, and no parquet, Arrow, tar or CIFAR files. "
        f"Point --data at one data set, or {_AS_FOLDERS}"
    )


def _unpack(file: Path, tool: str) -> InputError:
    return InputError(
        f"{file}: this archive cannot be read in place. Unpack it with `{tool}` in an empty folder, "
        "with any others of the data set, and point --data at that folder."
    )


def _holds_samples(archive: Path) -> bool:
    """Whether an image has a label file of its own name, as in WebDataset."""
    images, labels = set(), set()
    for name in member_names(archive):
        key = name.rpartition(".")[0]
        if is_image(name):
            images.add(key)
        elif name.endswith((".cls", ".json")):
            labels.add(key)
        if key in images and key in labels:
            return True
    return False
