"""Nothing is dropped or swapped in silence: each fault is an error that names its file."""

import re
import shutil
import struct
import tarfile
import zlib

import pyarrow as pa
import pytest

from dccbench.data.dataset import open_dataset, open_held_out
from dccbench.errors import InputError
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, encode, made_up, picture, tar_bytes, write


def refusal(root):
    with pytest.raises(InputError) as raised:
        open_dataset(str(root))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        (layouts.folders, f"train/{IDS[0]}/12.JPEG"),
        (layouts.ilsvrc, f"ILSVRC2012_img_train.tar, {IDS[0]}_12.JPEG"),
        (layouts.parquet, "train-00000-of-00002.parquet, row 6"),
        (layouts.webdataset, f"imagenet1k-train-0000.tar, {IDS[0]}_12.jpg"),
    ],
)
def test_an_unreadable_image_is_named(tmp_path, layout, named):
    pictures = made_up()
    pictures.train.append((IDS[0], b"<html>Not found</html>"))
    assert f"{named}: cannot be read (not a known image format)" in refusal(layout(tmp_path, pictures))


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (layouts.parquet, "data/train-00000-of-00002.parquet"),
        (layouts.parquet, "data/validation-00001-of-00002.parquet"),
        (layouts.webdataset, "imagenet1k-train-0002.tar"),
        (layouts.ilsvrc, "ILSVRC2012_img_val.tar"),
        (layouts.ilsvrc, "ILSVRC2012_devkit_t12.tar.gz"),
        (layouts.packed, "train-00000.arrow"),
        (layouts.saved_to_disk, "train/data-00001-of-00002.arrow"),
    ],
)
def test_a_cut_or_missing_file_is_named(tmp_path, layout, name):
    root = layout(tmp_path, made_up())
    whole = (root / name).read_bytes()
    for length in (min(len(whole) // 2, 1024), 0):
        write(root / name, whole[:length])
        assert name in refusal(root)
    (root / name).unlink()
    assert name in refusal(root)


@pytest.mark.parametrize("number", [0, 1])
def test_a_gap_in_unlisted_shards_is_named(tmp_path, number):
    root = layouts.webdataset(tmp_path, made_up())
    (root / "_info.json").unlink()
    (root / f"imagenet1k-train-000{number}.tar").unlink()
    assert f"imagenet1k-train-000{number}.tar: this shard is missing" in refusal(root)


def test_an_arrow_stream_cut_between_batches_is_not_taken_for_whole(tmp_path):
    file = next(layouts.saved_to_disk(tmp_path, made_up()).glob("train/data-*"))
    stream = pa.BufferReader(file.read_bytes())
    pa.ipc.open_stream(stream).read_next_batch()
    write(file, file.read_bytes()[: stream.tell()])
    assert f"{file}: not a whole Arrow stream" in refusal(tmp_path)


def test_a_copied_shard_is_not_counted_twice(tmp_path):
    root = layouts.webdataset(tmp_path, made_up())
    shutil.copy(root / "imagenet1k-train-0001.tar", root / "imagenet1k-train-0001 (1).tar")
    assert "0001 (1).tar" in refusal(root)


JPEG = encode(picture(0))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.jpg", JPEG)], "a: has no label"),
        ([("a.jpg", JPEG), ("a.cls", b"-1")], "a.jpg: the label -1 is not one of"),
        ([("a.cls", b"0")], "a.cls: its sample has no image"),
        ([("a.json", b'{"label": 0}')], "a.json: its sample has no image"),
        ([("a.jpg", JPEG), ("a.png", JPEG), ("a.cls", b"0")], "a.png: its sample has another image"),
        ([("n01440764_1.jpg", JPEG), ("n01440764_1.cls", b"449")], "its label, 449, stands for"),
        ([], "holds no images"),
    ],
)
def test_a_faulty_webdataset_sample_is_named(tmp_path, members, message):
    root = layouts.webdataset(tmp_path, made_up())
    write(root / "imagenet1k-validation-0001.tar", tar_bytes(members))
    assert "imagenet1k-validation-0001.tar" in refusal(root)
    assert message in refusal(root)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole, start: whole[:start] + bytes(1024) + whole[start + 1024 :],
        lambda whole, start: whole[:start] + bytes(2**23),
        lambda whole, start: whole + whole,
    ],
    ids=["gap", "preallocated", "joined"],
)
def test_zeros_inside_a_tar_do_not_end_it_early(tmp_path, damage):
    file = layouts.ilsvrc(tmp_path, made_up()) / "ILSVRC2012_img_val.tar"
    with tarfile.open(file) as archive:
        start = archive.getmembers()[3].offset
    write(file, damage(file.read_bytes(), start))
    assert f"{file}: not a whole, uncompressed tar file (it goes on after an end mark" in refusal(tmp_path)


def test_a_tar_cut_between_files_or_with_a_damaged_header_is_refused(tmp_path):
    file = layouts.ilsvrc(tmp_path, made_up()) / "ILSVRC2012_img_val.tar"
    whole = file.read_bytes()
    with tarfile.open(file) as archive:
        start = archive.getmembers()[3].offset
    for content, cause in [
        (whole[:start], "it is cut short"),
        (whole[: start + 100], "it is cut short"),
        (whole[: start + 600], "it is cut short"),
        (whole[:start] + b"?" + whole[start + 1 :], "no valid header"),
    ]:
        write(file, content)
        assert cause in refusal(tmp_path)


def test_an_empty_line_does_not_shift_the_class_names(tmp_path):
    root = layouts.webdataset(tmp_path, made_up("abc"), prefix="mine", order="abc")
    write(root / "classnames.txt", "a\n\nb\nc\n")
    assert "classnames.txt: has an empty line" in refusal(root)


def test_test_is_not_scored_in_place_of_a_broken_link_to_val(tmp_path):
    root = layouts.folders(tmp_path, made_up(), "test")
    (root / "val").symlink_to(tmp_path / "unmounted")
    assert f"{root / 'val'}: links to" in refusal(root)


def test_a_folder_around_the_classes_is_not_taken_for_the_one_class(tmp_path):
    root = layouts.folders(tmp_path, made_up(("data/cat", "data/dog")))
    assert "train/data: is the only class" in refusal(root)


def test_a_second_copy_of_a_listed_image_is_not_scored_twice(tmp_path):
    image = next(layouts.kaggle(tmp_path, made_up()).rglob("ILSVRC2012_val_00000002.JPEG"))
    shutil.copy(image, image.with_suffix(".jpg"))
    assert "00000002.jpg: has the same name as ILSVRC2012_val_00000002.JPEG" in refusal(tmp_path)


def test_a_link_in_a_tar_is_not_followed_or_dropped(tmp_path):
    root, link = layouts.webdataset(tmp_path, made_up()), tarfile.TarInfo("a.jpg")
    link.type, link.linkname = tarfile.SYMTYPE, "../elsewhere.jpg"
    with tarfile.open(root / "imagenet1k-train-0001.tar", "w") as archive:
        archive.addfile(link)
    assert "a.jpg: is a link" in refusal(root)


def test_an_unlabelled_split_is_refused(tmp_path):
    root = layouts.parquet(tmp_path / "parquet", made_up())
    for file in [*root.glob("data/validation*"), *root.glob("data/train*")]:
        file.unlink()
    assert "test-00000-of-00001.parquet, row 0: the label -1" in refusal(root)
    root = layouts.tiny_imagenet(tmp_path / "tiny", made_up())
    shutil.rmtree(root / "val")
    shutil.rmtree(root / "train")
    assert "test: has no class folders, so no labels" in refusal(root)


def test_parquet_too_large_to_train_from_can_still_be_scored_and_packed(tmp_path, monkeypatch):
    from dccbench.data.pack import pack

    root = layouts.parquet(tmp_path / "parquet", made_up())
    fingerprint = open_dataset(str(root)).spec.fingerprint
    monkeypatch.setattr("dccbench.data.sources.parquet.MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr("dccbench.data.dataset.MAX_SEQUENTIAL_BYTES", 0)
    assert "dccbench data pack" in refusal(root)
    held_out = open_held_out(str(root)).held_out
    assert {held_out.encoded(index) for index in range(6)} == {content for _, content in made_up().val}
    pack(str(root), tmp_path / "pack", None, 2, lambda done, total: None)
    assert open_dataset(str(tmp_path / "pack")).spec.fingerprint == fingerprint


def png_claiming(width, height):
    content = bytearray(encode(picture(0), "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (png_claiming(9_000, 9_000), "over the limit of 80,000,000 pixels"),
        (png_claiming(100_000, 100_000), "over the limit of 80,000,000 pixels"),
        (png_claiming(1, 60_000), "over the limit of 1,000 to 1"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a known image format"),
        (b"", "it is empty"),
        (encode(picture(0).convert("F"), "TIFF"), "black and white are unknown"),
    ],
    ids=["large", "huge", "thin", "postscript", "empty", "floats"],
)
def test_an_image_past_a_limit_is_refused_by_its_header(tmp_path, content, message):
    root = layouts.folders(tmp_path, made_up())
    write(root / "val" / IDS[0] / "odd.png", content)
    assert "odd.png" in refusal(root)
    assert message in refusal(root)


def test_a_huge_file_is_refused_unread(tmp_path):
    root = layouts.folders(tmp_path, made_up())
    with (root / "val" / IDS[0] / "film.jpg").open("wb") as file:
        file.truncate(2**36)
    assert "film.jpg: cannot be read (over the limit of 256 MiB)" in refusal(root)


def test_other_mistakes_say_what_to_do(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "has no train or val folder" in refusal(tmp_path)
    root = layouts.folders(tmp_path / "folders", made_up())
    (root / "train" / "n09999999").mkdir()
    assert "n09999999: holds no images" in refusal(root)


def as_spreadsheet(text):
    rows = [line.split(",") for line in text.splitlines()]
    lines = [f'{number};"{labels}";"{image}.JPEG";' for number, (image, labels) in enumerate(rows)]
    return "\ufeff" + "\r\n".join(["Validation labels;;;", ";;;", *lines, ";;;"])


@pytest.mark.parametrize(
    "resave", [as_spreadsheet, str.upper, lambda text: text.replace(",", "\t").replace("\n", "\r")]
)
def test_a_label_file_saved_by_a_spreadsheet_reads_the_same(tmp_path, resave, caplog):
    root = layouts.kaggle(tmp_path, made_up())
    clean, file = open_dataset(str(root)).spec, root / "LOC_val_solution.csv"
    write(file, resave(file.read_text()))
    assert open_dataset(str(root)).spec == clean
    assert not caplog.text


@pytest.mark.parametrize(
    ("resave", "message"),
    [
        (lambda text: text.encode("utf-16"), "Save it as UTF-8"),
        (lambda text: text.replace("_00000003,", "_00000030,"), "ILSVRC2012_val_00000003.JPEG"),
        (lambda text: f"{text}ILSVRC2012_val_00000001,{IDS[0]} 1 2 3 4", "line 8"),
        (lambda text: re.sub(r"ILSVRC\w+", "", text), "gives it no WordNet id"),
    ],
)
def test_a_faulty_label_file_is_explained(tmp_path, resave, message):
    file = layouts.kaggle(tmp_path, made_up()) / "LOC_val_solution.csv"
    write(file, resave(file.read_text()))
    assert "LOC_val_solution.csv" in refusal(tmp_path)
    assert message in refusal(tmp_path)


def test_listed_images_that_are_absent_are_reported(tmp_path, caplog):
    root = layouts.kaggle(tmp_path, Pictures([], made_up().val))
    next(root.rglob("ILSVRC2012_val_00000002.JPEG")).unlink()
    assert len(open_held_out(str(root)).held_out) == 5
    assert "lists 1 images that are not in" in caplog.text
