"""Folders of image files, labelled by class folders or by a label file."""

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dccbench.data.classes import WORDNET_ID, as_wordnet_ids, classes_of_texts, numbered, plain
from dccbench.data.sources.imagenet import DEVKIT
from dccbench.data.sources.listing import (
    LabelledFiles,
    check_not_wrapped,
    class_folders,
    devkit_wordnet_ids,
    has_labels,
    is_flat,
    is_labelled,
    list_held_out,
    list_train,
    listed_labels,
    train_classes,
)
from dccbench.data.sources.metadata import METADATA_FILES, NoLabelColumnError
from dccbench.data.sources.names import SPLIT_NAMES, TEST, held_out_name
from dccbench.data.sources.split_tables import list_tables, split_in
from dccbench.data.splits import EncodedSplit, Source, Wanted
from dccbench.errors import InputError
from dccbench.records.privacy import storable

log = logging.getLogger(__name__)


class FolderSplit(EncodedSplit):
    def __init__(self, paths: Sequence[str], labels: Sequence[int]) -> None:
        # One array, because forked workers would each copy a list of a million strings.
        self._paths = np.array([os.fsencode(path) for path in paths])
        self._states = np.fromiter(map(_size_and_times, paths), np.dtype((np.int64, 3)), len(paths))
        self.labels = np.array(labels, dtype=np.int64)

    def where(self, index: int) -> str:
        return os.fsdecode(self._paths[index])

    def encoded(self, index: int) -> bytes:
        self.check_file_size(index, self._states[index, 0])
        try:
            return Path(self.where(index)).read_bytes()
        except OSError as error:
            raise self.unreadable(index, error.strerror) from None

    def encoded_sizes(self) -> NDArray[np.int64]:
        return self._states[:, 0].astype(np.int64)

    def stamp(self, rows: slice) -> str:
        content = hashlib.sha256(self._paths[rows].data)
        content.update(self._states[rows].data)
        return content.hexdigest()


def _size_and_times(path: str) -> tuple[int, int, int]:
    try:
        state = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0, 0, 0  # a broken link, say: reading it gives the error, so `data check` can list them all
    return state.st_size, state.st_mtime_ns, state.st_ctime_ns


def split_folders(root: Path) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for path in sorted(root.iterdir()):
        name = path.name.lower()
        if name in SPLIT_NAMES and path.is_symlink() and not path.exists():
            # Otherwise a missing val would quietly hand its place to test.
            raise InputError(f"{path}: links to {path.readlink()}, which does not exist. Mend or remove it.")
        if name in SPLIT_NAMES and path.is_dir() and folders.setdefault(name, path) != path:
            raise InputError(f"{folders[name]} and {path} name the same split. Remove or rename one.")
    return folders


def open_folders(root: Path, folders: dict[str, Path], wanted: Wanted) -> Source:
    """`folders` has each split's folder by its name, or a folder of no split under ""."""
    if folders.keys() == {"train", TEST}:
        check_not_wrapped(folders[TEST])
        if not has_labels(folders[TEST], train_classes(folders["train"])):
            folders = {"train": folders["train"]}
    name, only_split = held_out_name(root, folders, wanted.test)
    needed = [folders[name], *([folders["train"]] if wanted.train and "train" in folders else [])]
    if (lacks_labels := not all(map(is_labelled, needed))) or only_split == "train":
        # Class folders need no table, so there one without labels is no fault.
        with suppress(*([] if lacks_labels else [NoLabelColumnError])):
            if listed := list_tables(root):
                return open_listed(root, _unlisted(folders, listed) | listed, wanted)
    if only_split == "train":
        _check_no_other_split(root, folders[name])
    if only_split or not name:
        return replace(_open_splits({"val": folders[name]}, "val", wanted), only_split=only_split)
    return _open_splits(folders, name, wanted)


def _check_no_other_split(root: Path, train: Path) -> None:
    classes = set(class_folders(train)) - {"images"}
    for name in class_folders(root):
        if name != train.name and not classes.isdisjoint(class_folders(root / name)):
            raise InputError(
                f"{root / name}: has the classes of {train.name}. Name it val or test, or move it away."
            )


def _unlisted(folders: dict[str, Path], listed: dict[str, LabelledFiles]) -> dict[str, LabelledFiles]:
    return {
        split_in(name): (list_train if name == "train" else list_held_out)(folder)
        for name, folder in folders.items()
        if "" not in listed and split_in(name) not in listed and (name != TEST or is_labelled(folder))
    }


def open_listed(root: Path, listings: dict[str, LabelledFiles], wanted: Wanted) -> Source:
    """Open the splits that tables have given."""
    name, only_split = held_out_name(root, listings, wanted.test)
    train = None if only_split else listings.get("train")
    classes, label_of = classes_of_texts([*listings[name].names, *(train.names if train else ())])

    def split(listing: LabelledFiles) -> FolderSplit:
        return FolderSplit(listing.paths, [label_of[name] for name in listing.names])

    return Source(
        f"folders with {next(each.label_file.name for each in listings.values() if each.label_file)}",
        classes,
        split(train) if train and wanted.train else None,
        split(listings[name]),
        stored_order=classes if classes == numbered(len(classes)) else None,
        has_spare_test=name != TEST and TEST in listings,
        only_split=only_split,
    )


def _open_splits(folders: dict[str, Path], held_out_split: str, wanted: Wanted) -> Source:
    held_out_folder, train_folder = folders[held_out_split], folders.get("train")
    for folder in filter(None, (train_folder, held_out_folder)):
        check_not_wrapped(folder)
    held_out = list_held_out(held_out_folder)
    train = list_train(train_folder) if train_folder and wanted.train else None
    train_names = set(train.names) if train else train_classes(train_folder)
    if ids := devkit_wordnet_ids(held_out, held_out_folder):
        if train_names.isdisjoint(held_out.names):
            held_out = held_out._replace(names=ids)
        else:  # the fingerprint depends on the training folders' numbers
            log.warning(
                "%s: its classes keep the devkit's numbers. To score ImageNet weights, give --data %s.",
                train_folder,
                held_out_folder,
            )

    stored_order = None
    if held_out.label_file and held_out.label_file.name in METADATA_FILES:
        classes, label_of = classes_of_texts([*train_names, *held_out.names])
        stored_order = classes if classes == numbered(len(classes)) else None
    else:
        written = sorted(train_names or set(held_out.names))
        classes = as_wordnet_ids(list(map(storable, written)))
        label_of = {name: label for known in (classes, written) for label, name in enumerate(known)}
        alike = {plain(storable(name)): label for name, label in label_of.items()}
        names = {name: plain(storable(name)) for name in set(held_out.names)}
        label_of = {name: alike[look] for name, look in names.items() if look in alike} | label_of

    def split(listing: LabelledFiles) -> FolderSplit:
        for name in sorted(set(listing.names) - label_of.keys()):
            by_number = name.isdecimal() and all(map(WORDNET_ID.fullmatch, classes))
            fix = f"If it is the devkit's number, put {DEVKIT}.tar.gz beside val. If not, rename it."
            raise InputError(
                f"{listing.paths[listing.names.index(name)]}: the train split has no class {name}. "
                + (fix if by_number else "Rename or remove that class.")
            )
        return FolderSplit(listing.paths, [label_of[name] for name in listing.names])

    others = [folder for folder in folders.values() if folder not in (train_folder, held_out_folder)]
    has_spare_test = False
    with suppress(InputError):  # a split that is not used may be in any state
        has_spare_test = folders.get(TEST) in others and has_labels(folders[TEST], label_of)
    return Source(
        f"folders with {held_out.label_file.name}" if held_out.label_file else "folders",
        classes,
        split(train) if train else None,
        split(held_out),
        stored_order=stored_order,
        unused=tuple(folder for folder in others if not is_flat(folder) or listed_labels(folder)),
        has_spare_test=has_spare_test,
    )
