"""Order a split by its content and fingerprint it, so that neither depends on layout or file names."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dccbench.data.cache import Arrays, cached
from dccbench.data.decode import MAX_FILE_BYTES, drawing_in_alpha, upright_turn
from dccbench.data.splits import DecodedSplit, EncodedSplit, Split
from dccbench.spec.files import digest

# These three decide which fingerprint a data set gets, so changing one would rename runs.
MAX_DECODED_BYTES = 2**30
MAX_DECODED_IMAGES = 100_000
MAX_HASHED_FILES = 5_000


class OrderedSplit(NamedTuple):
    split: Split
    order: NDArray[np.int64]  # the place of each image in stored order
    fingerprint: str
    file_bytes: int | None = None  # None where the pixels, not the files, were fingerprinted
    pixel_keys: NDArray[np.int64] | None = None  # where they were: one for each image, in stored order


def in_content_order(split: Split) -> OrderedSplit:
    if isinstance(split, DecodedSplit):
        return _by_pixels(split)
    assert isinstance(split, EncodedSplit)
    files = split.with_random_access()
    if (decoded := _decode_if_small(files)) is not None:
        return _by_pixels(decoded)
    found = cached("order", files_stamp(files), lambda: _by_files(files))
    order = found["order"]
    return OrderedSplit(files.subset(order), order, str(found["fingerprint"]), int(found["file_bytes"]))


def decoding_marks(split: Split) -> list[str]:
    """Return how the pixels differ from the files' own top 8 bits as stored, which earlier releases took.

    Whatever knows a split by its files must add these, or it would pass such pixels off as the same.
    """
    if not isinstance(split, EncodedSplit):
        return []
    upright, bits = split.decoding
    turned = in_alpha = False
    for file in split.sample(MAX_HASHED_FILES):
        turned = turned or (upright and upright_turn(file) is not None)
        in_alpha = in_alpha or drawing_in_alpha(file) is not None
    return ["upright"] * turned + [f"{bits} bits"] * (bits not in (None, 16)) + ["alpha"] * in_alpha


def set_aside(ordered: OrderedSplit, share: float) -> NDArray[np.bool_]:
    """Mark each class's share of the images, in content order. Changing the choice renames runs.

    Copies stay on one side. Those under several labels are not marked, nor is every image of a class.
    """
    labels, keys = ordered.split.labels, _copy_keys(ordered.split)
    counts = np.bincount(labels)
    # Rounding the running total keeps the whole, and each class, within one image of its share.
    quotas = np.diff(np.rint(share * counts.cumsum()).astype(np.int64), prepend=0)
    room = np.minimum(quotas, counts - 1).tolist()
    _, first, group, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    candidates = np.setdiff1d(np.arange(len(first)), group[labels != labels[first][group]])
    # Files are ordered by size, so they need shuffling. NumPy keeps this stream the same in every version.
    lots = np.random.PCG64(0).random_raw(len(labels))
    candidates = candidates[np.argsort(lots[first[candidates]], kind="stable")]
    chosen = np.zeros(len(first), np.bool_)
    for one, label, size in np.stack([candidates, labels[first[candidates]], sizes[candidates]], 1).tolist():
        if size <= room[label]:
            room[label] -= size
            chosen[one] = True
    return chosen[group]


def _copy_keys(split: Split) -> NDArray[np.int64]:
    """Return a key that only copies share. Files count as copies only within a class, which is cheap."""
    if isinstance(split, DecodedSplit):
        return np.array([content_key(image.tobytes()) for image in split.pixels], np.int64)
    assert isinstance(split, EncodedSplit)
    found = cached("copies", files_stamp(split), lambda: {"keys": _tie_breaks(split, split.encoded_sizes())})
    keys = found["keys"]
    return np.where(keys, keys, -1 - np.arange(len(keys)))


def files_stamp(split: EncodedSplit) -> str:
    """Return a digest that changes with the split's files, their labels or their decoding."""
    labels = hashlib.sha256(split.labels.tobytes()).hexdigest()
    return digest([split.stamp(slice(None)), labels, split.decoding])


def _decode_if_small(split: EncodedSplit) -> DecodedSplit | None:
    width, height = split.image(0).size
    if len(split) > MAX_DECODED_IMAGES or len(split) * height * width * 3 > MAX_DECODED_BYTES:
        return None
    pixels = np.empty((len(split), height, width, 3), dtype=np.uint8)
    for index in range(len(split)):
        image = split.image(index)
        if image.size != (width, height):
            return None
        pixels[index] = np.asarray(image)
    return DecodedSplit(pixels, split.labels).decoded_as(split.decoding)


def _by_pixels(split: DecodedSplit) -> OrderedSplit:
    keys = [
        int(label).to_bytes(4, "big") + hashlib.sha256(image.tobytes()).digest()
        for image, label in zip(split.pixels, split.labels, strict=True)
    ]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    content = hashlib.sha256(b"".join(keys[index] for index in order)).hexdigest()
    return OrderedSplit(
        split.subset(np.array(order)),
        np.array(order),
        digest([split.pixels.shape, content]),
        pixel_keys=np.frombuffer(b"".join(key[-8:] for key in keys), np.int64),
    )


def _by_files(split: EncodedSplit) -> Arrays:
    """Hash every label and file size, and the bytes of evenly spaced files: all of them in a small split."""
    sizes = split.encoded_sizes()
    # A bad file is better found now than in the middle of a run.
    suspect = (sizes == 0) | (sizes > MAX_FILE_BYTES) | (len(split) <= MAX_HASHED_FILES)
    for index in np.flatnonzero(suspect):
        split.image(int(index))
    keys = (_tie_breaks(split, sizes), sizes, split.labels)
    order = np.lexsort(keys)
    content = hashlib.sha256()
    for key in keys:
        content.update(key[order].astype("<i8").tobytes())
    for index in order[:: -(-len(split) // MAX_HASHED_FILES)]:
        content.update(split.encoded(int(index)))
    content.update(", ".join(decoding_marks(split.subset(order))).encode())
    return {"order": order, "fingerprint": np.array(content.hexdigest()), "file_bytes": np.array(sizes.sum())}


def _tie_breaks(split: EncodedSplit, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Hash the files that share a class and a size with another: only their bytes can order them."""
    order = np.lexsort((sizes, split.labels))
    same_as_next = (np.diff(sizes[order]) == 0) & (np.diff(split.labels[order]) == 0)
    tied = np.zeros(len(split), dtype=np.bool_)
    tied[order[:-1][same_as_next]] = tied[order[1:][same_as_next]] = True
    hashes = np.zeros(len(split), dtype=np.int64)
    for index in np.flatnonzero(tied):
        hashes[index] = content_key(split.encoded(int(index)))
    return hashes


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:7], "big")
