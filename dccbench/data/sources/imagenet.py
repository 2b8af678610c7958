"""ImageNet's own forms: the original tars, and labels from the devkit, Kaggle or Tiny-ImageNet."""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from dccbench.data.classes import WORDNET_ID
from dccbench.data.sources.archives import read_named
from dccbench.data.sources.names import is_image
from dccbench.data.sources.tar import Entry, Tar, index_tars
from dccbench.data.splits import Source
from dccbench.errors import InputError, one_line
from dccbench.spec.files import read_text

log = logging.getLogger(__name__)

MAX_BYTES = 2**25
KAGGLE_LABELS = "LOC_val_solution.csv"
TINY_IMAGENET_LABELS = "val_annotations.txt"
DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_CLASSES, _DEVKIT_LABELS = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"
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


def find_devkit(folder: Path) -> Path | None:
    places = (folder / f"{DEVKIT}{suffix}" for suffix in ("", ".tar.gz", ".tar"))
    return next((path for path in places if path.exists()), None)


def classes_of(images: Sequence[str], label_file: Path, place: Path) -> list[str]:
    """Return the WordNet id of each image, which are named as they are in `place`."""
    keys = [_key(image) for image in images]
    listed = (
        _read_devkit(label_file)[1]
        if label_file.name.startswith(DEVKIT)
        else _read_table(label_file, set(keys))
    )
    image_of: dict[str, str] = {}
    for image, key in zip(images, keys, strict=True):
        if image_of.setdefault(key, image) != image:
            raise InputError(f"{place / image}: has the same name as {image_of[key]}. Remove the copy.")
        if key not in listed:
            raise InputError(
                f"{place / image}: {label_file} gives it no WordNet id. Add its row, or remove the image."
            )
    if absent := listed.keys() - keys:
        log.warning(
            "%s lists %d images that are not in %s, such as %s.", label_file, len(absent), place, min(absent)
        )
    return [listed[key] for key in keys]


def from_devkit_numbers(images: Sequence[str], numbers: Sequence[str], devkit: Path) -> list[str] | None:
    """Return the WordNet id of each image's class folder, or None if these are numbered in another way."""
    id_of, listed = _read_devkit(devkit)
    ids = [id_of.get(int(number), "") for number in numbers]
    truths = [listed.get(_key(image)) for image in images]
    agree = all(truth in (None, own) for truth, own in zip(truths, ids, strict=True))
    return ids if agree and all(ids) else None


def _key(image: str) -> str:
    return image.rpartition("/")[2].partition(".")[0].lower()


def _read_table(file: Path, images: set[str]) -> dict[str, str]:
    """A row is a line with an image's name and a WordNet id, so separators and headers do not matter."""
    listed: dict[str, str] = {}
    for number, line in enumerate(read_text(file, MAX_BYTES).splitlines(), 1):
        words = re.findall(r"[\w./-]+", line.lower())
        # Kaggle repeats the id for each box in the image.
        wordnet_id = next(filter(WORDNET_ID.fullmatch, words), None)
        others = [_key(word) for word in words if not WORDNET_ID.fullmatch(word)]
        # A plain number may be a row number or a box's corner, so it is the last choice for the name.
        names = [word for word in others if not word.isdecimal()] or [w for w in others[:1] if w in images]
        if wordnet_id is None or not names:
            continue
        image = next((name for name in names if name in images), names[0])
        if listed.setdefault(image, wordnet_id) != wordnet_id:
            raise InputError(
                f"{file}, line {number}: {image} is {wordnet_id} here and {listed[image]} above. Keep one."
            )
    return listed


def _read_devkit(devkit: Path) -> tuple[dict[int, str], dict[str, str]]:
    """Return the WordNet id of each of the devkit's unsorted class numbers, and of each image."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    files = read_named(devkit / "data" if devkit.is_dir() else devkit, (_DEVKIT_CLASSES, _DEVKIT_LABELS))
    for name in {_DEVKIT_CLASSES, _DEVKIT_LABELS} - files.keys():
        raise InputError(f"{devkit}: has no data/{name}. Download the devkit again.")
    try:
        # The stubs leave out the open files that loadmat takes.
        meta = loadmat(io.BytesIO(files[_DEVKIT_CLASSES]), squeeze_me=True)  # type: ignore[arg-type]
        synsets = meta["synsets"].reshape(-1)
        id_of = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets if row["num_children"] == 0}
        numbers = files[_DEVKIT_LABELS].decode("utf-8-sig").split()
        return id_of, {
            f"ilsvrc2012_val_{line:08}": id_of[int(number)] for line, number in enumerate(numbers, 1)
        }
    except (LookupError, MatReadError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{devkit}: not the ILSVRC2012 devkit ({one_line(error)}). Download it again."
        ) from None
