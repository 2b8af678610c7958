"""What is not read gets advice. Each test follows it, and must end with the data."""

import gzip
import re
import shutil
import subprocess
import zipfile

import pytest

from dccbench.data.dataset import open_dataset
from dccbench.errors import InputError
from tests.data import layouts
from tests.data.layouts import made_up, tar_bytes, write
from tests.support import needs_program


def told(path, advice):
    with pytest.raises(InputError, match=re.escape(advice)):
        open_dataset(str(path))


def assert_opens(path):
    spec = open_dataset(str(path)).spec
    assert (len(spec.classes), spec.train_images, spec.held_out_images) == (3, 12, 6)


def members(folder, above):
    return [(str(file.relative_to(above)), file.read_bytes()) for file in folder.rglob("*.JPEG")]


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    return layouts.folders(tmp_path_factory.mktemp("unpacked") / "pets", made_up())


@needs_program("tar")
@pytest.mark.parametrize(
    ("name", "mode"), [("pets.tar.gz", "w:gz"), ("pets.tgz", "w:gz"), ("pets.tar.gz", "w"), ("pets.tar", "w")]
)
def test_an_archive_of_class_folders_is_unpacked(tmp_path, classes, name, mode):
    file = write(tmp_path / "downloads" / name, tar_bytes(members(classes, classes.parent), mode))
    for path in (file, file.parent):
        told(path, "it with `tar -xf` in an empty folder")
    (tmp_path / "empty").mkdir()
    subprocess.run(["tar", "-xf", file], cwd=tmp_path / "empty", check=True)
    assert_opens(tmp_path / "empty")


def test_a_zip_for_each_split_is_unpacked(tmp_path, classes):
    for split in ("train", "val"):
        file = shutil.make_archive(tmp_path / "downloads" / split, "zip", classes, split)
        told(file, "`unzip` in an empty folder, with any others")
        with zipfile.ZipFile(file) as archive:
            archive.extractall(tmp_path / "empty")
    told(tmp_path / "downloads", "`unzip`")
    assert_opens(tmp_path / "empty")


@needs_program("gunzip")
@pytest.mark.parametrize("suffix", [".gz", ""])
def test_compressed_shards_are_decompressed(tmp_path, suffix):
    root = layouts.webdataset(tmp_path, made_up())
    write(root / "_info.json", (root / "_info.json").read_text().replace(".tar", f".tar{suffix}"))
    for shard in list(root.glob("*.tar")):
        write(shard, gzip.compress(shard.read_bytes())).rename(f"{shard}{suffix}")
    told(root, "Decompress each with gunzip" if suffix else "Add .gz to the name, and gunzip it")
    for shard in list(root.glob("*.tar")):
        shard.rename(f"{shard}.gz")
    subprocess.run(["gunzip", *root.glob("*.gz")], check=True)
    assert_opens(root)


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        (layouts.parquet, "data/train*"),
        (layouts.webdataset, "*.tar"),
        (layouts.ilsvrc, "*val.tar"),
        (layouts.saved_to_disk, "dataset_dict.json"),
        (layouts.metadata_jsonl, "metadata.jsonl"),
        (layouts.packed, "pack.json"),
    ],
)
def test_one_file_of_a_data_set_leads_to_its_folder(tmp_path, layout, part):
    file = next(layout(tmp_path, made_up()).glob(part))
    told(file, "Point --data at the folder that holds them all")
    assert_opens(file.parent)


def test_splits_under_other_names_are_not_taken_for_classes(tmp_path):
    root = layouts.folders(tmp_path, made_up())
    names = {"train": "Training", "val": "test_images"}
    for name, other in names.items():
        (root / name).rename(root / other)
    told(root, "has Training and test_images. Name the splits' folders train and val")
    for name, other in names.items():
        (root / other).rename(root / name)
    assert_opens(root)


def test_a_folder_of_data_sets_is_not_taken_for_classes(tmp_path):
    for name in ("first", "second"):
        layouts.folders(tmp_path / name, made_up())
    told(tmp_path, "Point --data at one data set")


def test_another_format_is_told_a_layout(tmp_path):
    file = write(tmp_path / "train.tfrecord", b"")
    for path in (file, tmp_path):
        told(path, "write the images as train/CLASS/")


def test_imagenets_class_tars_are_unpacked(tmp_path):
    root = layouts.flat_with_devkit(tmp_path, made_up())
    for folder in list(root.glob("train/*")):
        write(folder.with_suffix(".tar"), tar_bytes(members(folder, folder)))
        shutil.rmtree(folder)
    told(root, "Unpack each into a folder of its name")
    for file in list(root.glob("train/*")):
        shutil.unpack_archive(file, file.with_suffix(""), filter="data")
    assert_opens(root)


def test_a_clone_without_git_lfs_is_told_so(tmp_path):
    write(tmp_path / "test.parquet", "version https://git-lfs.github.com/spec/v1\n")
    told(tmp_path, "git lfs pull")


def test_a_pack_without_its_manifest_is_not_read_as_other_arrow_files(tmp_path):
    (layouts.packed(tmp_path, made_up()) / "pack.json").unlink()
    told(tmp_path / "pack", "pack.json: is missing. Copy it again, or pack the data into a new folder")
