"""Data that reads without error, and would give a score that misleads."""

import pytest

from dccbench.data.check import check
from dccbench.data.dataset import open_dataset, open_held_out
from dccbench.data.decode import decode
from dccbench.data.flaws import find_copies, flaws
from dccbench.data.sources.folders import FolderSplit
from dccbench.errors import InputError
from dccbench.study.leaks import check_data
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, encode, made_up, picture, write


def seen_by_run(root):
    dataset = open_dataset(str(root))
    return flaws(dataset.source, find_copies(dataset.source, dataset.pixel_keys))


def seen_by_check(root):
    return check(str(root), 2, lambda done, total: None).warnings


def seen_by_both(root):
    lines = seen_by_run(root)
    assert lines == seen_by_check(root)
    return lines


def of_one_size(count, first=0):
    return [(IDS[n % 3], encode(picture(n), "BMP")) for n in range(first, first + count)]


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
    reads, encoded = [], FolderSplit.encoded
    monkeypatch.setattr(FolderSplit, "encoded", lambda *place: reads.append(place) or encoded(*place))
    copies = find_copies(dataset.source, None)
    assert copies.leaked.startswith("at least ")
    count = len(reads)
    assert 0 < count <= 2 * 12
    assert (find_copies(dataset.source, None), len(reads)) == (copies, count)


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


@pytest.mark.parametrize("one_size", [True, False])
def test_a_held_out_split_with_many_training_images_is_refused(tmp_path, one_size):
    rows = of_one_size(70) if one_size else made_up(train=70).train
    few, many = (
        open_dataset(str(layouts.folders(tmp_path / str(copies), Pictures(rows[:30], rows[30 - copies :]))))
        for copies in (2, 3)
    )
    check_data(few, None, [])
    with pytest.raises(
        InputError, match=r"3 of 43 held-out images \(7%\) are also training.*Remove the copies"
    ):
        check_data(many, None, [])


def test_a_leak_is_judged_from_a_sample_of_a_large_set(tmp_path, monkeypatch):
    monkeypatch.setattr("dccbench.data.flaws.MAX_COMPARED_FILES", 4)
    rows = [(IDS[n % 3], encode(picture(0, 8 + 4 * n, 8), "BMP")) for n in range(100)]
    dataset = open_dataset(str(layouts.folders(tmp_path, Pictures(rows, rows))))
    with pytest.raises(InputError, match="at least 2 of 100 held-out images"):
        check_data(dataset, None, [])
