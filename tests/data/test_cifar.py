import functools
import os
import pickle

import numpy as np
import pytest

from dccbench.data.dataset import open_dataset
from dccbench.data.flaws import find_copies, flaws
from dccbench.data.splits import DecodedSplit
from dccbench.errors import InputError
from dccbench.spec.paper import load_paper
from tests.data import layouts
from tests.data.layouts import Pictures, cifar100_files, encode, python2_pickle, tar_bytes, write
from tests.support import SHARED, needs_shared

CLASSES = ("apple", "bear", "cup", "dolphin", "fox", "girl", "train")


def noise(count, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)
    return DecodedSplit(pixels, np.arange(count) % len(CLASSES))


TRAIN, TEST = noise(20, 0), noise(7, 1)


def unpacked(root, files):
    for name, content in files.items():
        write(root / name, content)
    return root


def archive(path, files, mode="w:gz"):
    return write(path, tar_bytes(((f"cifar-100-python/{name}", file) for name, file in files.items()), mode))


def as_pictures(train, test, classes):
    def rows(split):
        return [(classes[label], encode(split.pixels[i], "PNG")) for i, label in enumerate(split.labels)]

    return Pictures(rows(train), rows(test))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    root = layouts.folders(tmp_path_factory.mktemp("pngs"), as_pictures(TRAIN, TEST, CLASSES), "test")
    return open_dataset(str(root)).spec


def assert_is(reference, path):
    spec = open_dataset(str(path)).spec
    assert (spec.classes, spec.fingerprint) == (CLASSES, reference.fingerprint)


@pytest.mark.parametrize("binary", [False, True])
def test_packed_or_unpacked_and_from_the_folder_above(tmp_path, reference, binary):
    files, name = (
        cifar100_files(TRAIN, TEST, CLASSES, binary),
        f"cifar-100-{'binary' if binary else 'python'}",
    )
    assert_is(reference, archive(tmp_path / "a" / f"{name}.tar.gz", files))
    assert_is(reference, tmp_path / "a")
    assert_is(reference, unpacked(tmp_path / "b" / name, files))
    assert_is(reference, tmp_path / "b")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_files_pickled_again_by_python_3(tmp_path, reference, protocol):
    dump = functools.partial(pickle.dumps, protocol=protocol)
    assert_is(reference, unpacked(tmp_path, cifar100_files(TRAIN, TEST, CLASSES, False, dump)))


@pytest.mark.parametrize("binary", [False, True])
def test_cifar10(tmp_path, reference, binary):
    batches = {f"data_batch_{n + 1}": (TRAIN.pixels[n::5], TRAIN.labels[n::5]) for n in range(5)}
    for name, (pixels, labels) in (batches | {"test_batch": (TEST.pixels, TEST.labels)}).items():
        planes = pixels.transpose(0, 3, 1, 2).reshape(-1, 3072)
        if binary:
            write(tmp_path / f"{name}.bin", np.hstack([labels[:, None].astype(np.uint8), planes]).tobytes())
        else:
            write(tmp_path / name, python2_pickle({"data": planes, "labels": labels.tolist()}))
    if binary:
        write(tmp_path / "batches.meta.txt", "\n".join(CLASSES))
    else:
        write(tmp_path / "batches.meta", python2_pickle({"label_names": list(CLASSES)}))
    assert_is(reference, tmp_path)
    next(tmp_path.glob("data_batch_3*")).unlink()
    with pytest.raises(InputError, match=r"data_batch_3.*is missing"):
        open_dataset(str(tmp_path))


def test_shards_and_a_pack_give_the_same_fingerprint(tmp_path, reference):
    from dccbench.data.pack import pack

    pictures = as_pictures(TRAIN, TEST, CLASSES)
    assert_is(reference, layouts.parquet(tmp_path / "parquet", pictures, list(CLASSES)))
    shards = layouts.webdataset(tmp_path / "shards", pictures, "cifar", list(CLASSES))
    assert open_dataset(str(shards)).spec.fingerprint == reference.fingerprint
    source = unpacked(tmp_path / "cifar", cifar100_files(TRAIN, TEST, CLASSES, binary=True))
    pack(str(source), tmp_path / "pack", None, 1, lambda done, total: None)
    assert_is(reference, tmp_path / "pack")


@needs_shared
@pytest.mark.slow
def test_all_of_cifar100_is_the_standard_set_as_parquet_and_as_an_archive(tmp_path):
    standard = load_paper().protocols["cifar100"].data
    real = open_dataset(str(SHARED / "data" / "cifar100"))
    assert standard.matches(real.spec)
    copies = find_copies(real.source, real.pixel_keys)
    (duplicates,) = flaws(real.source, copies)
    assert not copies.is_leak
    assert "10 of 10,000 held-out images (0.1%)" in duplicates
    assert "34 of 60,000 images" in duplicates
    files = cifar100_files(real.train, real.held_out, real.spec.classes, binary=False)
    path = archive(tmp_path / "cifar-100-python.tar", files, "w")
    assert standard.matches(open_dataset(str(path)).spec)
    path.unlink()


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    files = cifar100_files(TRAIN, TEST, CLASSES, binary=False) | {"test": pickle.dumps(MakesFolder())}
    with pytest.raises(InputError, match=r"test: not a CIFAR file.*asks to run \w+\.mkdir"):
        open_dataset(str(unpacked(tmp_path / "cifar", files)))
    assert not (tmp_path / "ran").exists()


def test_an_archive_writes_nothing(tmp_path, reference, monkeypatch):
    files = cifar100_files(TRAIN, TEST, CLASSES, binary=True) | {"../../escaped": b"x"}
    path = archive(tmp_path / "a" / "b" / "cifar.tar.gz", files)
    monkeypatch.chdir(path.parent)
    assert_is(reference, path)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


@pytest.mark.parametrize(
    ("binary", "name", "content", "message"),
    [
        (True, "train.bin", bytes(4000), "ends inside an image"),
        (True, "test.bin", bytes([0, 99]) + bytes(3072), "not one of the 7 classes"),
        (True, "test.bin", b"", "0 images"),
        (False, "train", b"<html>", "not a CIFAR file"),
        (False, "train", pickle.dumps({"data": np.array([None]), "fine_labels": [0]}), "not rows of uint8"),
        (False, "meta", pickle.dumps([1]), "not a CIFAR file"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_damaged_file_is_named(tmp_path, binary, name, content, message):
    unpacked(tmp_path, cifar100_files(TRAIN, TEST, CLASSES, binary) | {name: content})
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        open_dataset(str(tmp_path))


def test_a_cut_or_altered_archive_is_refused(tmp_path):
    whole = archive(tmp_path / "cifar.tar.gz", cifar100_files(TRAIN, TEST, CLASSES, True)).read_bytes()
    for content in (whole[:30_000], whole[:30_000] + bytes(4) + whole[30_004:], b"<html>"):
        with pytest.raises(InputError, match=r"cifar\.tar\.gz: not a whole tar archive"):
            open_dataset(str(write(tmp_path / "cifar.tar.gz", content)))


def test_an_archive_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("dccbench.data.sources.archives.MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        open_dataset(str(archive(tmp_path / "cifar.tar.gz", {"train": bytes(2**21)})))
