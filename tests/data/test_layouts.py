"""The same images give the same classes, labels, order and fingerprint in every layout."""

import io
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from dccbench.data.dataset import open_dataset, open_held_out
from dccbench.errors import InputError
from tests.data import layouts
from tests.data.layouts import IDS, IMAGENET_LAYOUTS, Pictures, encode, made_up, picture, tar_bytes, write
from tests.support import needs_shared


def contents(split):
    return [(int(label), split.image(index).tobytes()) for index, label in enumerate(split.labels)]


def expected(rows, classes):
    return sorted((classes.index(n), Image.open(io.BytesIO(c)).convert("RGB").tobytes()) for n, c in rows)


def assert_same(dataset, reference):
    assert dataset.spec.model_dump(exclude={"name", "layout"}) == reference.spec.model_dump(
        exclude={"name", "layout"}
    )
    assert contents(dataset.train) == contents(reference.train)
    assert contents(dataset.held_out) == contents(reference.held_out)


@pytest.mark.parametrize("layout", IMAGENET_LAYOUTS + layouts.TEXT_LAYOUTS)
def test_every_layout_gives_the_same_data(tmp_path, layout):
    pictures = made_up()
    dataset = open_dataset(str(layout(tmp_path / "data", pictures)))
    assert dataset.spec.classes == IDS
    assert sorted(contents(dataset.train)) == expected(pictures.train, IDS)
    assert sorted(contents(dataset.held_out)) == expected(pictures.val, IDS)
    assert_same(dataset, open_dataset(str(layouts.folders(tmp_path / "reference", pictures))))


@needs_shared
@pytest.mark.parametrize("layout", [layouts.ilsvrc, layouts.parquet, layouts.webdataset])
def test_real_photographs_give_the_same_data(tmp_path, layout):
    photos = layouts.real_photos()[::8]
    pictures = Pictures(photos, photos[::2])
    reference = open_dataset(str(layouts.folders(tmp_path / "reference", pictures)))
    assert_same(open_dataset(str(layout(tmp_path / "data", pictures))), reference)


def test_files_of_one_size_are_ordered_by_content(tmp_path):
    pictures = made_up(train=30, kind="BMP")
    pictures.train += [(IDS[0], encode(picture(seed), "BMP")) for seed in range(100, 106)]
    backwards = Pictures(pictures.train[::-1], pictures.val[::-1])
    first, second = layouts.folders(tmp_path / "a", pictures), layouts.folders(tmp_path / "b", backwards)
    assert_same(open_dataset(str(first)), open_dataset(str(second)))


@pytest.mark.parametrize("layout", IMAGENET_LAYOUTS + layouts.TEXT_LAYOUTS)
def test_a_held_out_split_alone_serves_eval_but_not_training(tmp_path, layout):
    pictures = Pictures([], made_up().val)
    root = str(layout(tmp_path / "data", pictures))
    source = open_held_out(root)
    assert sorted(contents(source.held_out)) == expected(pictures.val, source.classes)
    with pytest.raises(InputError, match="has no train split"):
        open_dataset(root)


@pytest.mark.parametrize("layout", IMAGENET_LAYOUTS)
def test_eval_leaves_the_training_split_unread(tmp_path, layout):
    root = layout(tmp_path / "data", made_up())
    for file in root.rglob("*"):
        if file.is_file() and "train" in str(file.relative_to(root)):
            file.write_bytes(b"damaged")
    assert len(open_held_out(str(root)).held_out) == 6
    with pytest.raises(InputError, match="train"):
        open_dataset(str(root))


@pytest.mark.parametrize("name", ["val", "Validation", "TEST", "valid"])
def test_the_held_out_folder_has_several_names(tmp_path, name):
    assert open_dataset(str(layouts.folders(tmp_path, made_up(), name))).spec.held_out_images == 6


@pytest.mark.parametrize("classes", [("2", "10", "0"), ("apple", "bear", "train"), ("invalid", "valid")])
@pytest.mark.parametrize("given", ["imagenet-a", "."])
def test_a_bare_folder_of_classes_is_a_held_out_split(tmp_path, classes, given):
    pictures = Pictures([], made_up(classes).val)
    write(layouts.folders(tmp_path, pictures, "imagenet-a") / "imagenet-a" / "README.txt", "")
    source = open_held_out(str(tmp_path / given))
    assert sorted(source.classes) == sorted(classes)
    assert sorted(contents(source.held_out)) == expected(pictures.val, source.classes)


@pytest.mark.parametrize("layout", [layouts.metadata_csv, layouts.saved_to_disk])
def test_one_split_under_any_name_is_a_held_out_split(tmp_path, layout):
    pictures = Pictures([], made_up().val)
    folder = next(layout(tmp_path, pictures).glob("val*")).rename(tmp_path / "sketches")
    assert sorted(contents(open_held_out(str(folder)).held_out)) == expected(pictures.val, IDS)


def by_devkit_number(root, pictures, splits):
    layouts.devkit(layouts.folders(root, pictures), pictures)
    for split in splits:
        for number, name in enumerate(IDS[1:] + IDS[:1], 1):
            (root / split / name).rename(root / split / str(number))
    return root


def test_held_out_folders_named_by_devkit_number_get_wordnet_ids(tmp_path):
    root = by_devkit_number(tmp_path / "numbers", made_up(), ["val"])
    assert_same(open_dataset(str(root)), open_dataset(str(layouts.folders(tmp_path / "ids", made_up()))))
    next(root.glob("*devkit*")).unlink()
    with pytest.raises(InputError, match=r"put ILSVRC2012_devkit_t12\.tar\.gz beside val"):
        open_dataset(str(root))


def test_numbers_that_the_devkit_contradicts_are_not_taken_for_its_own(tmp_path):
    root = by_devkit_number(tmp_path, Pictures([], made_up().val), ["val"])
    assert open_held_out(str(root)).classes == IDS
    (root / "val" / "2" / "0.JPEG").rename(root / "val" / "1" / f"{layouts.val_name(0)}.JPEG")
    assert open_held_out(str(root)).classes == ("1", "2", "3")


def test_a_devkit_does_not_change_the_fingerprint_of_numbered_training_folders(tmp_path, caplog):
    root = by_devkit_number(tmp_path, made_up(), ["train", "val"])
    beside = open_dataset(str(root))
    assert f"give --data {root / 'val'}" in caplog.text
    assert open_held_out(str(root / "val")).classes == IDS
    next(root.glob("*devkit*")).unlink()
    assert_same(beside, open_dataset(str(root)))


def test_hugging_faces_cra_is_crab(tmp_path):
    right, cut = ["couch", "crab", "crocodile"], ["couch", "cra", "crocodile"]
    dataset = open_dataset(str(layouts.parquet(tmp_path / "hub", made_up(right), right, cut)))
    assert_same(dataset, open_dataset(str(layouts.folders(tmp_path / "folders", made_up(right)))))
    assert dataset.source.stored_order == tuple(right)


def test_the_held_out_folder_itself_can_be_given(tmp_path):
    layouts.folders(tmp_path, made_up(("apple", "train")), "test")
    source = open_held_out(str(tmp_path / "test"))
    assert (source.classes, len(source.held_out)) == (("apple", "train"), 6)


@pytest.mark.parametrize("inside", ["ILSVRC", "ILSVRC/Data/CLS-LOC", "ILSVRC/Data/CLS-LOC/val"])
def test_kaggles_inner_folders_find_the_labels(tmp_path, inside):
    pictures = made_up()
    source = open_held_out(str(layouts.kaggle(tmp_path, pictures) / inside))
    assert sorted(contents(source.held_out)) == expected(pictures.val, IDS)


def test_tars_left_where_they_were_unpacked_change_nothing(tmp_path):
    root = layouts.flat_with_devkit(tmp_path, made_up())
    before = open_dataset(str(root)).spec
    write(root / "val" / "ILSVRC2012_img_val.tar", b"")
    write(root / "train" / f"{IDS[0]}.tar", b"")
    assert open_dataset(str(root)).spec == before


def test_an_empty_train_folder_does_not_stop_eval(tmp_path):
    (layouts.folders(tmp_path, Pictures([], made_up().val)) / "train").mkdir()
    assert open_held_out(str(tmp_path)).classes == IDS


def test_folders_named_by_id_and_word_are_keyed_by_id(tmp_path):
    root = layouts.folders(tmp_path, made_up([f"{name}_crane" for name in IDS]))
    assert open_dataset(str(root)).spec.classes == IDS


def test_a_subset_with_readable_names_is_keyed_by_id(tmp_path):
    order = ["n01443537", "n01440764"]
    names = ["goldfish, Carassius auratus", "tench, Tinca tinca"]
    pictures = made_up(order)
    dataset = open_dataset(str(layouts.parquet(tmp_path, pictures, order, names)))
    assert dataset.spec.classes == tuple(sorted(order))
    assert sorted(contents(dataset.train)) == expected(pictures.train, sorted(order))


def test_any_class_order_in_shards_gives_the_labels_of_folders(tmp_path):
    order = ["pear", "apple", "fig"]
    pictures = made_up(order)
    reference = open_dataset(str(layouts.folders(tmp_path / "folders", pictures)))
    assert_same(open_dataset(str(layouts.parquet(tmp_path / "parquet", pictures, order))), reference)
    shards = layouts.webdataset(tmp_path / "shards", pictures, "fruit", order)
    assert open_dataset(str(shards)).spec.classes == ("0", "1", "2")
    write(shards / "classnames.txt", "\ufeffpear\r\napple\r\nfig\r\n")
    assert_same(open_dataset(str(shards)), reference)


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_dialects_long_names_and_json_labels(tmp_path, kind):
    pictures = made_up(("cat", "dog"))
    for split, rows in pictures.splits():
        members = [("__MACOSX/0.jpg", b"stray"), ("./._0.jpg", b"stray")]
        for index, (name, content) in enumerate(rows):
            key = f"./{'é' * 40}.d/{'x' * 60}/{index}"
            members += [(f"{key}.JPG", content), (f"{key}.json", f'{{"label": "{name}"}}'.encode())]
        write(tmp_path / "shards" / split / "0.tar", tar_bytes(members, kind=kind))
    reference = open_dataset(str(layouts.folders(tmp_path / "folders", pictures)))
    assert_same(open_dataset(str(tmp_path / "shards")), reference)


def test_a_copy_keeps_the_fingerprint_and_an_edit_changes_it(tmp_path):
    root = layouts.folders(tmp_path / "here", made_up())
    before = open_dataset(str(root)).spec.fingerprint
    copy = shutil.copytree(root, tmp_path / "there")
    assert open_dataset(str(copy)).spec.fingerprint == before
    (copy / "val" / IDS[2] / "0.JPEG").rename(copy / "val" / IDS[0] / "moved.JPEG")
    write(root / "train" / IDS[2] / "0.JPEG", encode(picture(99)))
    assert len({before, *(open_dataset(str(path)).spec.fingerprint for path in (root, copy))}) == 3


def test_the_fingerprint_of_digits_is_fixed():
    fingerprint = open_dataset("digits").spec.fingerprint
    assert fingerprint == "3fcfc7d2ebfd64d747c0db2ce430478ed07e4f53f453d72a15960718df90b8ac"


def test_a_split_can_be_sent_to_a_spawned_worker(tmp_path):
    for layout in (layouts.ilsvrc, layouts.parquet):
        split = open_dataset(str(layout(tmp_path / layout.__name__, made_up()))).train
        before, sent = contents(split), pickle.dumps(split)
        del split
        assert contents(pickle.loads(sent)) == before


def test_more_shards_than_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr("dccbench.data.sources.ranges.MAX_OPEN_FILES", 1)
    pictures = made_up()
    dataset = open_dataset(str(layouts.webdataset(tmp_path, pictures)))
    assert sorted(contents(dataset.train)) == expected(pictures.train, IDS)
    assert np.bincount(dataset.train.labels).tolist() == [4, 4, 4]
