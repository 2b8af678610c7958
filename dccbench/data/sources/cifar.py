"""CIFAR-100's and CIFAR-10's own files, Python or binary, packed or unpacked."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dccbench.data.sources.archives import ARCHIVE_SUFFIXES, read_named
from dccbench.data.sources.plain_pickle import as_text, load_plain
from dccbench.data.splits import DecodedSplit, Source
from dccbench.errors import InputError, one_line

SIDE = 32
IMAGE_BYTES = 3 * SIDE * SIDE
_PICKLE_FAULTS = (
    *(pickle.UnpicklingError, AttributeError, EOFError, LookupError),
    *(MemoryError, OverflowError, TypeError, ValueError),
)


@dataclass(frozen=True)
class _Edition:
    """A binary record is `label_bytes` of labels, finest last, then pixels. Pickles have `label_key`."""

    train: tuple[str, ...]
    test: str
    names: str
    label_bytes: int = 0
    label_key: str = ""

    @property
    def files(self) -> tuple[str, ...]:
        return *self.train, self.test, self.names


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_EDITIONS = (
    _Edition(("train",), "test", "meta", label_key="fine_label"),
    _Edition(("train.bin",), "test.bin", "fine_label_names.txt", label_bytes=2),
    _Edition(_BATCHES, "test_batch", "batches.meta", label_key="label"),
    _Edition(tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", "batches.meta.txt", label_bytes=1),
)
CIFAR_FILES = {name for edition in _EDITIONS for name in edition.files}


def find_cifar(root: Path) -> Path | None:
    """Return `root` if it holds CIFAR's files, or else the one CIFAR folder or archive in it."""
    if _holds_cifar(root):
        return root
    found = [
        path
        for path in sorted(root.glob("cifar-10*"))
        if _holds_cifar(path) or path.name.partition(".")[0].endswith(("-python", "-binary"))
        if path.is_dir() or path.name.endswith(ARCHIVE_SUFFIXES)
    ]
    if len({path.name.startswith("cifar-100") for path in found}) > 1:
        raise InputError(f"{root}: holds both CIFAR-10 and CIFAR-100. Point --data at one of them.")
    return min(found, key=Path.is_file, default=None)


def _holds_cifar(folder: Path) -> bool:
    return any((folder / name).is_file() for name in CIFAR_FILES)


def open_cifar(path: Path, with_train: bool) -> Source:
    training_files = {name for edition in _EDITIONS for name in edition.train}
    files = read_named(path, CIFAR_FILES if with_train else CIFAR_FILES - training_files)
    edition = max(_EDITIONS, key=lambda edition: len(files.keys() & edition.files))
    has_train = bool(files.keys() & edition.train)
    for name in edition.files if has_train else (edition.test, edition.names):
        if name not in files:
            raise InputError(f"{path / name}: is missing. Download CIFAR again.")
    classes = _read_names(path / edition.names, files[edition.names], edition)

    def split(*names: str) -> DecodedSplit:
        parts = [_read_batch(path / name, files.pop(name), edition, len(classes)) for name in names]
        planes, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
        pixels = np.ascontiguousarray(planes.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1))
        return DecodedSplit(pixels, labels, str(path / names[0]))

    train = split(*edition.train) if has_train else None
    return Source("cifar", classes, train, split(edition.test), stored_order=classes)


def _read_names(file: Path, content: bytes, edition: _Edition) -> tuple[str, ...]:
    try:
        if edition.label_bytes:
            return tuple(content.decode("utf-8-sig").split())
        return tuple(map(as_text, load_plain(content)[f"{edition.label_key}_names"]))
    except _PICKLE_FAULTS as error:
        raise _damaged(file, one_line(error)) from None


def _read_batch(
    file: Path, content: bytes, edition: _Edition, class_count: int
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    if edition.label_bytes:
        record_bytes = edition.label_bytes + IMAGE_BYTES
        if len(content) % record_bytes:
            raise _damaged(file, "it ends inside an image")
        records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
        planes, labels = (
            records[:, edition.label_bytes :],
            records[:, edition.label_bytes - 1].astype(np.int64),
        )
    else:
        try:
            batch = load_plain(content)
            planes = np.frombuffer(batch["data"].content, np.uint8).reshape(-1, IMAGE_BYTES)
            labels = np.fromiter(batch[f"{edition.label_key}s"], np.int64)
        except _PICKLE_FAULTS as error:
            raise _damaged(file, one_line(error)) from None
    if not len(labels) or len(labels) != len(planes):
        raise _damaged(file, f"it has {len(planes)} images and {len(labels)} labels")
    if labels.min() < 0 or labels.max() >= class_count:
        raise _damaged(file, f"a label is not one of the {class_count} classes in {edition.names}")
    return planes, labels


def _damaged(file: Path, cause: str) -> InputError:
    return InputError(f"{file}: not a CIFAR file ({cause}). Download CIFAR again.")
