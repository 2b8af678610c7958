"""The original ILSVRC2012 tar files with the devkit, read in place."""

import logging
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from dccbench.data.classes import WORDNET_ID
from dccbench.data.sources.label_files import DEVKIT, classes_of, find_devkit
from dccbench.data.sources.names import is_image
from dccbench.data.sources.tar import Entry, Tar, index_tars
from dccbench.data.splits import Source
from dccbench.errors import InputError

log = logging.getLogger(__name__)

TRAIN_TAR, HELD_OUT_TAR = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"


def open_ilsvrc(root: Path, with_train: bool) -> Source:
    if not (root / HELD_OUT_TAR).exists():
        raise InputError(f"{root / HELD_OUT_TAR}: is missing. Put it beside {TRAIN_TAR}.")
    if (devkit := find_devkit(root)) is None:
        raise InputError(
            f"{root / DEVKIT}.tar.gz: is missing, and it holds the validation labels. Put it beside the tars."
        )
    held_out, file_names = index_tars("ilsvrc-val", [root / HELD_OUT_TAR], _held_out_entries)
    held_out_classes = classes_of(file_names, devkit, root / HELD_OUT_TAR)
    train, train_classes = None, list[str]()
    if with_train and (root / TRAIN_TAR).exists():
        train, train_classes = index_tars("ilsvrc-train", [root / TRAIN_TAR], _train_entries)
    elif with_train and (root / "train").is_dir():
        log.warning("%s: left out. To use it, unpack %s into val, beside it.", root / "train", HELD_OUT_TAR)
    label_of = {name: label for label, name in enumerate(dict.fromkeys(train_classes + held_out_classes))}
    held_out = held_out.relabelled(np.array([label_of[name] for name in held_out_classes]))
    return Source("ilsvrc tars", tuple(label_of), train, held_out)


def _held_out_entries(tar: Tar) -> Iterator[Entry]:
    return ((offset, size, name) for name, offset, size in tar.files() if is_image(name))


def _train_entries(tar: Tar) -> Iterator[Entry]:
    """The training tar holds one tar for each class, named by its WordNet id."""
    for name, start, length in tar.files():
        wordnet_id = PurePosixPath(name).name.removesuffix(".tar")
        if not WORDNET_ID.fullmatch(wordnet_id):
            raise InputError(
                f"{tar.path}, {name}: not a class's tar. Unpack the tars into train and val instead."
            )
        images = [
            (offset, size, wordnet_id) for image, offset, size in tar.files(start, length) if is_image(image)
        ]
        if not images:
            raise InputError(f"{tar.path}, {name}: holds no images. Download the file again.")
        yield from images
