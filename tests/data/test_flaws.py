"""Data that reads without error, and would give a score that misleads."""

import numpy as np
import pytest
from PIL import Image

from dccbench.data.check import check
from dccbench.data.dataset import open_dataset, open_held_out, warn_of_flaws
from dccbench.data.decode import decode, is_sideways
from dccbench.data.flaws import glance
from dccbench.data.sources.folders import FolderSplit
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, encode, made_up, picture, write


def seen_by_run(root):
    dataset = open_dataset(str(root))
    return glance(dataset.source, dataset.pixel_keys)


def seen_by_check(root):
    return check(str(root), 2, lambda done, total: None).warnings


def seen_by_both(root):
    lines = seen_by_run(root)
    assert lines == seen_by_check(root)
    return lines


def of_one_size(count, first=0):
    return [(IDS[n % 3], encode(picture(n), "BMP")) for n in range(first, first + count)]


def tagged(orientation, kind="JPEG"):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return encode(picture(99), kind, exif=tags)


@pytest.mark.parametrize("layout", layouts.IMAGENET_LAYOUTS + layouts.TEXT_LAYOUTS)
def test_sound_data_gives_no_warning_even_with_an_unlabelled_test_split(tmp_path, layout):
    assert seen_by_both(layout(tmp_path, made_up())) == []


def test_the_demo_gives_no_warning():
    assert seen_by_run("digits") == []


@pytest.mark.parametrize("layout", [layouts.folders, layouts.parquet, layouts.webdataset])
@pytest.mark.parametrize("decoded", ["neither", "held-out", "both"])
def test_copies_are_counted_in_one_line(tmp_path, layout, decoded):
    train = of_one_size(9) + ([] if decoded == "both" else [(IDS[0], encode(picture(50, 20, 20)))])
    held_out = of_one_size(3, 20) + ([(IDS[0], encode(picture(51, 20, 20)))] if decoded == "neither" else [])
    held_out += [train[0], (IDS[2], train[1][1])]
    train += [train[4], (IDS[0], train[5][1])]
    (line,) = seen_by_both(layout(tmp_path, Pictures(train, held_out)))
    assert f"2 of {len(held_out)} held-out images" in line
    assert f"4 of {len(train) + len(held_out)} images" in line


def test_a_leak_names_both_files(tmp_path):
    pictures = made_up()
    pictures.val.append(pictures.train[4])
    copies = f"val/{IDS[1]}/6.JPEG = train/{IDS[1]}/4.JPEG"
    assert seen_by_both(layouts.folders(tmp_path, pictures)) == [
        f"Exact duplicates: 1 of 7 held-out images (14%) are also training images, such as {copies}."
    ]


def test_check_finds_a_copy_in_another_format(tmp_path):
    pictures = made_up(kind="PNG")
    pictures.val.append((pictures.train[0][0], encode(decode(pictures.train[0][1]), "BMP")))
    assert "1 of 7 held-out images" in seen_by_check(layouts.folders(tmp_path, pictures))[0]


def test_a_run_reads_a_bounded_sample_and_only_once(tmp_path, monkeypatch):
    pictures = made_up(train=90, kind="BMP")
    dataset = open_dataset(str(layouts.folders(tmp_path, Pictures(pictures.train, pictures.train[:60]))))
    monkeypatch.setattr("dccbench.data.cache.MIN_ROWS", 0)
    monkeypatch.setattr("dccbench.data.flaws.MAX_COMPARED_FILES", 12)
    monkeypatch.setattr("dccbench.data.flaws.MAX_TAGS_READ", 3)
    reads, encoded = [], FolderSplit.encoded
    monkeypatch.setattr(FolderSplit, "encoded", lambda *place: reads.append(place) or encoded(*place))
    (line,) = glance(dataset.source, None)
    assert line.startswith("Exact duplicates: at least ")
    count = len(reads)
    assert 0 < count <= 2 * 12 + 2 * 3
    assert (glance(dataset.source, None), len(reads)) == ([line], count)


@pytest.mark.parametrize("layout", [layouts.folders, layouts.parquet, *layouts.TEXT_LAYOUTS])
def test_a_class_with_no_held_out_image_is_named_and_shifts_no_label(tmp_path, layout):
    root = layout(tmp_path, Pictures(made_up().train, made_up(IDS[::2]).val))
    assert seen_by_both(root) == [f"No held-out image, and so no score, for 1 of 3 classes: {IDS[1]}."]
    source = open_held_out(str(root))
    assert source.classes.index(IDS[2]) > 1


@pytest.mark.parametrize("layout", [layouts.folders, layouts.metadata_csv, layouts.text_parquet])
def test_an_unused_test_split_is_named_and_can_be_scored_as_advised(tmp_path, layout):
    root = layout(tmp_path / "data", made_up())
    (other,) = layout(tmp_path / "other", Pictures([], made_up(val=4).val)).iterdir()
    test = other.rename(root / other.name.replace("val", "test"))
    (line,) = seen_by_both(root)
    assert line.startswith(f"{test}: this split is not used outside a search")
    if test.is_file():
        test = write(tmp_path / "alone" / test.name, test.read_bytes()).parent
    assert len(open_held_out(str(test)).held_out) == 4


def test_a_sideways_photograph_is_named_and_read_as_stored(tmp_path, caplog):
    pictures = made_up()
    pictures.val.append((IDS[0], tagged(6)))
    (line,) = seen_by_both(root := layouts.folders(tmp_path, pictures))
    assert line.startswith("1 of 19 images (5.3%) are stored sideways")
    assert f"such as val/{IDS[0]}/6.JPEG" in line
    warn_of_flaws(open_dataset(str(root)))
    held_out = open_held_out(str(root)).held_out
    assert [message[:14] for message in caplog.messages] == ["1 of 19 images", "1 of 7 images "]
    assert decode(encode(picture(99))).tobytes() in [held_out.image(index).tobytes() for index in range(7)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [0, 1, 2, 3, 8])
def test_an_image_is_sideways_when_its_tag_is_set_and_not_applied(kind, orientation):
    content = tagged(orientation, kind)
    as_stored = np.array_equal(decode(content), decode(tagged(1, kind)))
    assert is_sideways(content) == (orientation > 1 and as_stored)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tags", [b"Exif\0\0", b"Exif\0\0junk" * 9, b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_faulty_tags_are_no_error(tags, kind):
    assert not is_sideways(encode(picture(0), kind, exif=tags))
