"""Small inputs that the usual readers mislabel without a word."""

import numpy as np
import pytest
from PIL import Image

from dccbench.data.classes import imagenet_names
from dccbench.data.dataset import open_dataset, open_held_out
from dccbench.errors import InputError
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, encode, made_up, picture, write


def test_a_flat_validation_folder_without_labels_is_refused(tmp_path):
    layouts.folders(tmp_path, Pictures(made_up().train, []))
    write(tmp_path / "val" / "ILSVRC2012_val_00000001.JPEG", encode(picture(0)))
    with pytest.raises(InputError, match=r"val: has no class folders.*LOC_val_solution\.csv"):
        open_dataset(str(tmp_path))


def test_a_flat_validation_folder_gets_kaggles_labels(tmp_path):
    dataset = open_dataset(str(layouts.kaggle(tmp_path, made_up())))
    assert np.bincount(dataset.held_out.labels).tolist() == [2, 2, 2]


def test_with_train_and_test_only_test_is_scored(tmp_path):
    root = str(layouts.folders(tmp_path, made_up(), "test"))
    assert len(open_dataset(root).held_out) == len(open_held_out(root).held_out) == 6


@pytest.mark.parametrize("opener", [open_dataset, open_held_out])
def test_the_root_is_never_scored(tmp_path, opener):
    layouts.folders(tmp_path, Pictures(made_up(train=15).train, []))
    assert len(opener(str(tmp_path)).held_out) == 3
    with pytest.raises(InputError, match="has no train or val folder"):
        opener(str(tmp_path / "train"))


def test_a_class_missing_from_validation_shifts_no_label(tmp_path):
    root = str(layouts.folders(tmp_path, Pictures(made_up("abc").train, made_up("ac").val)))
    assert set(open_dataset(root).held_out.labels) == set(open_held_out(root).held_out.labels) == {0, 2}


@pytest.mark.parametrize(
    "layout", [layout for layout in layouts.IMAGENET_LAYOUTS if layout != layouts.packed]
)
def test_an_unknown_validation_class_is_refused(tmp_path, layout):
    root = layout(tmp_path, Pictures(made_up(IDS[:2]).train, made_up().val))
    with pytest.raises(InputError, match=f"{tmp_path}.*{IDS[2]}"):
        open_dataset(str(root))


def test_numbered_folders_have_one_saved_map(tmp_path):
    dataset = open_dataset(str(layouts.folders(tmp_path, made_up(("10", "1", "2")))))
    assert dataset.spec.classes == ("1", "2", "10")
    for split in (dataset.train, dataset.held_out):
        assert all(f"/{dataset.spec.classes[n]}/" in split.where(i) for i, n in enumerate(split.labels))


@pytest.mark.parametrize("layout", [layouts.parquet, layouts.ilsvrc])
def test_classes_that_share_a_name_stay_apart_in_sorted_id_order(tmp_path, layout):
    twins = ("n02012849", "n03126707", "n03710637", "n03710721")
    assert [imagenet_names()[name].split(",")[0] for name in twins] == ["crane"] * 2 + ["maillot"] * 2
    pictures = made_up(twins, val=8)
    dataset = open_dataset(str(layout(tmp_path, pictures)))
    assert dataset.spec.classes == twins
    held_out = dataset.held_out
    assert {(twins[n], held_out.encoded(i)) for i, n in enumerate(held_out.labels)} == set(pictures.val)


def test_strays_are_neither_classes_nor_samples(tmp_path, caplog):
    root = layouts.folders(tmp_path, made_up())
    clean = open_dataset(str(root)).spec
    strays = [".ipynb_checkpoints/x.jpg", "__MACOSX/x.jpg", "@eaDir/x.jpg", "$RECYCLE.BIN/x.jpg", ".DS_Store"]
    in_class = ["._x.jpg", "Thumbs.db", "desktop.ini", "x.jpg~", ".ipynb_checkpoints/x.jpg", "~$x.jpg"]
    for split in ("train", "val"):
        for name in strays + [f"{IDS[0]}/{name}" for name in in_class]:
            write(root / split / name, encode(picture(0)))
    assert open_dataset(str(root)).spec == clean
    assert not caplog.text

    write(root / "train" / "loose.jpg", encode(picture(0)))
    write(root / "train" / IDS[0] / "no suffix", encode(picture(0)))
    assert open_dataset(str(root)).spec == clean
    assert "loose.jpg and 1 more: left out" in caplog.text


def test_nested_images_belong_to_the_outer_folder(tmp_path):
    assert open_dataset(str(layouts.tiny_imagenet(tmp_path, made_up()))).spec.classes == IDS


def test_a_truncated_jpeg_is_named(tmp_path):
    root = layouts.folders(tmp_path, made_up())
    write(root / "train" / IDS[1] / "cut.jpg", encode(picture(0, 200, 200))[:-400])
    with pytest.raises(InputError, match=r"cut\.jpg: cannot be read.*truncated"):
        open_dataset(str(root))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("CMYK", "JPEG"), ("L", "JPEG"), ("RGB", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG")],
)
def test_any_colour_mode_loads_as_rgb_whatever_its_name(tmp_path, mode, kind):
    image = picture(0).convert(mode)
    root = layouts.folders(tmp_path, Pictures([], [("a", encode(image, kind))]))
    loaded = open_held_out(str(root)).held_out.image(0)
    assert loaded.mode == "RGB"
    assert np.abs(np.asarray(loaded, int) - np.asarray(image.convert("RGB"))).mean() < 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled_and_not_clipped_to_white(tmp_path, kind):
    grey = np.asarray(picture(0).convert("L"))
    root = layouts.folders(tmp_path, Pictures([], [("a", encode(grey.astype(np.uint16) * 257, kind))]))
    assert open_held_out(str(root)).held_out.image(0) == Image.fromarray(grey).convert("RGB")


def test_a_cifar_pickle_is_read_as_latin1_and_needs_no_checksum(tmp_path):
    from dccbench.data.splits import DecodedSplit

    pixels = (np.arange(32 * 32 * 3) % 256).astype(np.uint8).reshape(1, 32, 32, 3)
    split = DecodedSplit(pixels, np.array([0]))
    for name, content in layouts.cifar100_files(split, split, ["apple"], binary=False).items():
        write(tmp_path / name, content)
    assert open_dataset(str(tmp_path)).train.image(0) == Image.fromarray(pixels[0])
