"""Open what `--data` names, and fingerprint it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dccbench.data.digits import open_digits
from dccbench.data.folders import open_folders, split_folders
from dccbench.data.parquet import open_parquet, parquet_files
from dccbench.data.splits import DecodedSplit, EncodedSplit, Source, Split
from dccbench.errors import InputError
from dccbench.spec.files import digest
from dccbench.spec.run import DataSpec
from dccbench.spec.suite import DIGITS

# These two decide which fingerprint a data set gets, so changing either would rename runs.
MAX_DECODED_BYTES = 2**30
MAX_HASHED_FILES = 5_000


@dataclass(frozen=True)
class Dataset:
    spec: DataSpec
    train: Split
    held_out: Split


def open_dataset(location: str) -> Dataset:
    try:
        source = open_digits() if location == DIGITS else _open_path(Path(location))
        train, train_fingerprint = _settle(source.train)
        held_out, held_out_fingerprint = _settle(source.held_out)
    except OSError as error:
        raise InputError(f"{error.filename!s}: {error.strerror}. Check the data at {location}.") from None
    spec = DataSpec(
        name=Path(location).resolve().name if location != DIGITS else DIGITS,
        layout=source.layout,
        classes=source.classes,
        train_images=len(train),
        held_out_images=len(held_out),
        fingerprint=digest([len(source.classes), train_fingerprint, held_out_fingerprint]),
    )
    return Dataset(spec, train, held_out)


def _open_path(root: Path) -> Source:
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise InputError(f"the data folder {root} {problem}. Point --data at a folder, or use --data digits.")
    folders = split_folders(root)
    # Asked first, so that a million class-folder images are not searched for parquet files.
    if "train" in folders and not any(folders["train"].glob("*.parquet")):
        return open_folders(root)
    if files := parquet_files(root):
        return open_parquet(root, files)
    raise InputError(
        f"the data folder {root} has no train folder and no parquet files. "
        "Point --data at a folder with train/CLASS/ and val/CLASS/, or with Hugging Face parquet files."
    )


def _settle(split: Split) -> tuple[Split, str]:
    """Return the split in the form that runs read, and its fingerprint."""
    if isinstance(split, EncodedSplit):
        decoded = _decode_if_small(split)
        if decoded is None:
            if len(split) <= MAX_HASHED_FILES:
                for index in range(len(split)):
                    split.image(index)  # a bad file is better found now than in the middle of a run
            return split, _file_fingerprint(split)
        split = decoded
    assert isinstance(split, DecodedSplit)
    # Ordering by content gives the same images the same run, whatever layout or file names they came in.
    keys = [
        int(label).to_bytes(4, "big") + hashlib.sha256(image.tobytes()).digest()
        for image, label in zip(split.pixels, split.labels, strict=True)
    ]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    content = hashlib.sha256(b"".join(keys[index] for index in order)).hexdigest()
    return DecodedSplit(split.pixels[order], split.labels[order]), digest([split.pixels.shape, content])


def _decode_if_small(split: EncodedSplit) -> DecodedSplit | None:
    width, height = split.image(0).size
    if len(split) * height * width * 3 > MAX_DECODED_BYTES:
        return None
    pixels = np.empty((len(split), height, width, 3), dtype=np.uint8)
    for index in range(len(split)):
        image = split.image(index)
        if image.size != (width, height):
            return None
        pixels[index] = np.asarray(image)
    return DecodedSplit(pixels, split.labels)


def _file_fingerprint(split: EncodedSplit) -> str:
    """Hash every label and file size, and the bytes of evenly spaced files: all of them in a small split."""
    content = hashlib.sha256(np.stack([split.labels, split.encoded_sizes()]).astype("<i8").tobytes())
    for index in range(0, len(split), -(-len(split) // MAX_HASHED_FILES)):
        content.update(split.encoded(index))
    return content.hexdigest()
