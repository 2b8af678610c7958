"""Class folders, with the held-out images in class folders too or flat beside a label file."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dccbench.data.classes import as_wordnet_ids
from dccbench.data.sources.label_files import KAGGLE_LABELS, TINY_IMAGENET_LABELS, classes_of, find_devkit
from dccbench.data.sources.names import NOTE_SUFFIXES, SPLIT_NAMES, held_out_name, is_image, is_stray
from dccbench.data.splits import EncodedSplit, Source
from dccbench.errors import InputError

log = logging.getLogger(__name__)

KAGGLE_NESTING = ("ILSVRC", "Data", "CLS-LOC")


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


def open_folders(root: Path, folders: dict[str, Path], with_train: bool) -> Source:
    held_out_folder, train_folder = folders[held_out_name(root, folders)], folders.get("train")
    class_folders = _class_folders(train_folder) if train_folder else []
    for folder in filter(None, (train_folder, held_out_folder)):
        _check_not_wrapped(folder)
    paths, names, layout = _held_out_images(held_out_folder)
    if train_folder and with_train and not class_folders:
        raise _unlabelled(train_folder)
    class_folders = class_folders or sorted(set(names))
    classes = as_wordnet_ids(class_folders)
    label_of = {name: label for known in (classes, class_folders) for label, name in enumerate(known)}
    for path, name in zip(paths, names, strict=True):
        if name not in label_of:
            raise InputError(f"{path}: the train split has no class {name}. Rename or remove that class.")
    held_out = FolderSplit(paths, [label_of[name] for name in names])
    if not (train_folder and with_train):
        return Source(layout, classes, None, held_out)
    paths, names = _images_by_class(train_folder)
    for name in sorted(set(class_folders) - set(names)):
        raise InputError(f"{train_folder / name}: holds no images. Fill it or remove it.")
    return Source(layout, classes, FolderSplit(paths, [label_of[name] for name in names]), held_out)


def _check_not_wrapped(split: Path) -> None:
    """Unpacking often adds a folder around the classes, which would then all count as one."""
    names = _class_folders(split)
    if len(names) == 1 and len(_class_folders(split / names[0])) > 1:
        raise InputError(
            f"{split / names[0]}: is the only class, and holds folders. If they are classes, move them up."
        )


def _held_out_images(folder: Path) -> tuple[list[str], list[str], str]:
    """Return the images' paths, their classes, and the name of the layout."""
    if _class_folders(folder) not in ([], ["images"]):
        paths, names = _images_by_class(folder)
        layout = "folders"
    elif label_file := _find_label_file(folder):
        left_out: list[str] = []
        paths = sorted(_images_under(str(folder), left_out))
        _warn_of(left_out)
        names = classes_of([os.path.relpath(path, folder) for path in paths], label_file, folder)
        layout = f"folders with {label_file.name}"
    else:
        raise _unlabelled(folder, f", or put {KAGGLE_LABELS} or the devkit beside it")
    if not paths:
        raise InputError(f"{folder}: holds no images. Put the held-out images in it.")
    return paths, names, layout


def _find_label_file(folder: Path) -> Path | None:
    root = folder.parent
    places = [folder / TINY_IMAGENET_LABELS, folder / KAGGLE_LABELS, root / KAGGLE_LABELS]
    if root.parts[-len(KAGGLE_NESTING) :] == KAGGLE_NESTING:
        places.append(root.parents[len(KAGGLE_NESTING) - 1] / KAGGLE_LABELS)
    return next((path for path in places if path.is_file()), None) or find_devkit(root)


def _unlabelled(folder: Path, other_fix: str = "") -> InputError:
    return InputError(
        f"{folder}: has no class folders, so no labels. Put each class's images in a folder{other_fix}."
    )


def _class_folders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and not is_stray(entry.name))


def _images_by_class(folder: Path) -> tuple[list[str], list[str]]:
    paths: list[str] = []
    names: list[str] = []
    with os.scandir(folder) as entries:
        left_out = [entry.path for entry in entries if not entry.is_dir() and _may_be_data(entry.name)]
    for name in _class_folders(folder):
        found = sorted(_images_under(str(folder / name), left_out))
        paths += found
        names += [name] * len(found)
    _warn_of(left_out)
    return paths, names


def _images_under(folder: str, left_out: list[str]) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_stray(entry.name):
                continue
            if entry.is_dir():
                yield from _images_under(entry.path, left_out)
            elif is_image(entry.name):
                yield entry.path
            elif _may_be_data(entry.name):
                left_out.append(entry.path)


def _may_be_data(name: str) -> bool:
    return not is_stray(name) and not name.lower().endswith(NOTE_SUFFIXES)


def _warn_of(left_out: list[str]) -> None:
    if left_out:
        log.warning(
            "%s%s: left out. A sample has an image's suffix and lies in a class folder.",
            min(left_out),
            f" and {len(left_out) - 1:,} more" if len(left_out) > 1 else "",
        )
