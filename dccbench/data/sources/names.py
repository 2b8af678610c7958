"""What a file's name says about it."""

import re
from collections.abc import Collection
from pathlib import Path

from dccbench.data.splits import OnlySplit
from dccbench.errors import InputError

TEST = "test"
# In order of preference: where both exist, as in ImageNet, `test` has no labels.
HELD_OUT_NAMES = ("val", "validation", "valid", TEST)
SPLIT_NAMES = ("train", *HELD_OUT_NAMES)

# Papers report the mean over these. ImageNet-C and CIFAR-C come with the extra ones too, for tuning.
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur"),
    *("zoom_blur", "snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate"),
    "jpeg_compression",
)
EXTRA_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
# Annotations and notes, which data sets keep beside their images.
NOTE_SUFFIXES = (".csv", ".json", ".jsonl", ".md", ".txt", ".xml")

_STRAY_NAMES = frozenset(
    {
        *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"),
        *("lost+found", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
    }
)


def is_stray(path: str) -> bool:
    """Whether a relative path, or a folder on it, was left by an operating system or an editor."""
    for name in path.lower().split("/"):
        if name in _STRAY_NAMES or (name.startswith((".", "~$")) and name not in (".", "..")):
            return True
    return path.endswith(("~", ":Zone.Identifier"))


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def split_named_in(path: str) -> str | None:
    words = [word for word in re.split(r"[^a-z]+", path.lower()) if word in SPLIT_NAMES]
    return words[-1] if words else None


def resembles_split(name: str) -> bool:
    """Such as `training`, `seg_test` or `val2017`."""
    return bool(re.search(r"(?<![a-z])(train|test|val|valid|validation|eval)(ing)?(?![a-z])", name.lower()))


def held_out_name(root: Path, names: Collection[str], prefer_test: bool) -> tuple[str, OnlySplit | None]:
    """Return the split to hold out or else the only one, with its kind. Images of no split are under ""."""
    for name in (TEST, *HELD_OUT_NAMES) if prefer_test else HELD_OUT_NAMES:
        if name in names:
            return name, None
    if "train" not in names:
        return "", None if split_named_in(root.name) in HELD_OUT_NAMES else "unnamed"
    if root.name.lower() == "train":
        raise InputError(f"{root}: is itself a training split. Point --data at the folder above.")
    return "train", "train"
