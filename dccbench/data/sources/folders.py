"""Folders of image files, labelled by class folders or by a label file."""

import hashlib
import logging
import os
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dccbench.data.classes import WORDNET_ID, as_wordnet_ids, classes_of_texts, numbered
from dccbench.data.sources.label_files import (
    DEVKIT,
)
from dccbench.data.sources.listing import (
    Listing,
    check_not_wrapped,
    class_folders,
    devkit_wordnet_ids,
    is_flat,
    list_held_out,
    list_train,
    listed_labels,
    train_classes,
)
from dccbench.data.sources.metadata import METADATA_FILES
from dccbench.data.sources.names import (
    SPLIT_NAMES,
    TEST,
    held_out_name,
)
from dccbench.data.splits import EncodedSplit, Source, Wanted
from dccbench.errors import InputError
from dccbench.records.formats import storable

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
    held_out_folder, train_folder = folders[held_out_name(root, folders, wanted.test)], folders.get("train")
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

    def split(listing: Listing) -> FolderSplit:
        for name in sorted(set(listing.names) - label_of.keys()):
            by_number = name.isdecimal() and all(map(WORDNET_ID.fullmatch, classes))
            fix = f"If it is the devkit's number, put {DEVKIT}.tar.gz beside val. If not, rename it."
            raise InputError(
                f"{listing.paths[listing.names.index(name)]}: the train split has no class {name}. "
                + (fix if by_number else "Rename or remove that class.")
            )
        return FolderSplit(listing.paths, [label_of[name] for name in listing.names])

    others = [folder for folder in folders.values() if folder not in (train_folder, held_out_folder)]
    return Source(
        f"folders with {held_out.label_file.name}" if held_out.label_file else "folders",
        classes,
        split(train) if train else None,
        split(held_out),
        stored_order=stored_order,
        unused=tuple(folder for folder in others if not is_flat(folder) or listed_labels(folder)),
        has_spare_test=folders.get(TEST) in others and _has_labels(folders[TEST], label_of),
    )


def _has_labels(folder: Path, known: Container[str]) -> bool:
    """Competitions put unlabelled images in one folder, such as `unknown`, to suit ImageFolder."""
    if is_flat(folder):
        return bool(listed_labels(folder))
    names = class_folders(folder)
    return len(names) > 1 or names[0] in known
