"""List one split's folder: its image files, and the class that a folder or a label file gives each."""

import logging
import os
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dccbench.data.classes import plain
from dccbench.data.sources.imagenet import (
    KAGGLE_LABELS,
    TINY_IMAGENET_LABELS,
    classes_of,
    find_devkit,
    from_devkit_numbers,
)
from dccbench.data.sources.metadata import (
    METADATA_FILES,
    NoLabelColumnError,
    find_metadata,
    labels_of,
    path_key,
    read_labels,
)
from dccbench.data.sources.names import (
    NOTE_SUFFIXES,
    SPLIT_NAMES,
    is_image,
    is_stray,
    split_named_in,
)
from dccbench.errors import InputError

log = logging.getLogger(__name__)

KAGGLE_NESTING = ("ILSVRC", "Data", "CLS-LOC")


class LabelledFiles(NamedTuple):
    """A split's images, the class of each, and the file that gave these, where the folders did not."""

    paths: list[str]
    names: list[str]
    label_file: Path | None = None


def is_labelled(split: Path) -> bool:
    return not is_flat(split) or bool(_find_label_file(split))


def has_labels(test: Path, train_classes: Container[str]) -> bool:
    """Competitions put unlabelled images in one folder, such as `unknown`, to suit ImageFolder."""
    if not is_flat(test):
        names = class_folders(test)
        return len(names) > 1 or names[0] in train_classes
    with suppress(NoLabelColumnError):
        if metadata := _find_metadata(test):
            return bool(read_labels(metadata, test))
    return False


def holds_images(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(is_image(entry.name) and not is_stray(entry.name) for entry in entries)


def is_flat(split: Path) -> bool:
    """A lone folder is no class if it is named images, or if a metadata file tells its images apart."""
    names = class_folders(split)
    return names in ([], ["images"]) or (len(names) == 1 and len(set(listed_labels(split).values())) > 1)


def check_not_wrapped(split: Path) -> None:
    """Unpacking often adds a folder around the classes, which would then all count as one."""
    names = class_folders(split)
    if (
        len(names) == 1
        and not (is_flat(split) and _find_metadata(split))
        and len(class_folders(split / names[0])) > 1
    ):
        raise InputError(
            f"{split / names[0]}: is the only class, and holds folders. If they are classes, move them up."
        )


def list_held_out(folder: Path) -> LabelledFiles:
    if not is_flat(folder):
        listing = _list_classes(folder)
    elif label_file := _find_label_file(folder):
        listing = _list_flat(folder, label_file)
    else:
        raise unlabelled(folder, f" For ImageNet, put {KAGGLE_LABELS} or the devkit beside it.")
    if not listing.paths:
        raise InputError(f"{folder}: holds no images. Put the held-out images in it.")
    return listing


def list_train(folder: Path) -> LabelledFiles:
    if is_flat(folder) and (metadata := _find_metadata(folder)):
        listing = _list_flat(folder, metadata)
        empty = [] if listing.paths else [""]
    elif names := class_folders(folder):
        listing = _list_classes(folder)
        empty = sorted(set(names) - set(listing.names))
    else:
        raise unlabelled(folder)
    for name in empty:
        raise InputError(f"{folder / name}: holds no images. Fill it or remove it.")
    return listing


def train_classes(folder: Path | None) -> set[str]:
    """Return the training classes without listing their images."""
    if folder and is_flat(folder) and (metadata := _find_metadata(folder)):
        return set(read_labels(metadata, folder).values())
    return set(class_folders(folder)) if folder else set()


def list_images(folder: Path) -> list[str]:
    left_out: list[str] = []
    paths = sorted(_images_under(str(folder), left_out))
    _warn_of(left_out)
    return paths


def _list_flat(folder: Path, label_file: Path) -> LabelledFiles:
    paths = list_images(folder)
    if label_file.name in METADATA_FILES:
        names = labels_of(paths, label_file, folder)
    else:
        names = classes_of([os.path.relpath(path, folder) for path in paths], label_file, folder)
    return LabelledFiles(paths, names, label_file)


def devkit_wordnet_ids(listing: LabelledFiles, folder: Path) -> list[str] | None:
    """Return each image's WordNet id, if the class folders bear the devkit's numbers."""
    numbers = not listing.label_file and all(map(str.isdecimal, listing.names))
    # Any other folder may only happen to lie beside the devkit.
    if numbers and split_named_in(folder.name) and (devkit := find_devkit(folder.parent)):
        return from_devkit_numbers(listing.paths, listing.names, devkit)
    return None


def _find_label_file(folder: Path) -> Path | None:
    if folder.name.lower() not in SPLIT_NAMES and (own := find_metadata(folder)):
        return own
    root = folder.parent
    places = [folder / TINY_IMAGENET_LABELS, folder / KAGGLE_LABELS, root / KAGGLE_LABELS]
    if root.parts[-len(KAGGLE_NESTING) :] == KAGGLE_NESTING:
        places.append(root.parents[len(KAGGLE_NESTING) - 1] / KAGGLE_LABELS)
    return (
        next((path for path in places if path.is_file()), None) or find_devkit(root) or _find_metadata(folder)
    )


def _find_metadata(folder: Path) -> Path | None:
    """One file above the splits may list them all."""
    return find_metadata(folder) or (
        find_metadata(folder.parent) if folder.name.lower() in SPLIT_NAMES else None
    )


def listed_labels(folder: Path) -> dict[str, str]:
    """Return what a metadata file says of a split that does not depend on it. It may hold only captions."""
    with suppress(InputError):
        if metadata := _find_metadata(folder):
            return read_labels(metadata, folder)
    return {}


def unlabelled(folder: Path, other_fix: str = "") -> InputError:
    return InputError(
        f"{folder}: has no class folders, so no labels. Put each class's images in a folder, or add a "
        f"metadata.csv with the columns file_name and label.{other_fix}"
    )


def class_folders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and not is_stray(entry.name))


def _list_classes(folder: Path) -> LabelledFiles:
    paths: list[str] = []
    names: list[str] = []
    with os.scandir(folder) as entries:
        left_out = [entry.path for entry in entries if not entry.is_dir() and _may_be_data(entry.name)]
    for name in class_folders(folder):
        found = sorted(_images_under(str(folder / name), left_out))
        paths += found
        names += [name] * len(found)
    _warn_of(left_out)
    if listed := listed_labels(folder):
        check_labels_agree(
            f"{folder}: its metadata file",
            zip(names, (listed.get(path_key(path), "") for path in paths), strict=True),
            "move the folders into one named images, and start each file_name with images/",
        )
    return LabelledFiles(paths, names)


def check_labels_agree(table: str, pairs: Iterable[tuple[str, str]], to_use_table: str) -> None:
    """`pairs` has each image's folder and its label in the table, which may name the classes otherwise."""
    distinct = {(folder, plain(label)) for folder, label in pairs if label}
    if any(len(set(side)) < len(distinct) for side in zip(*distinct, strict=True)):
        raise InputError(
            f"{table} gives other classes than the folders do. To use the folders', move the file away. "
            f"To use the file's, {to_use_table}."
        )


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
