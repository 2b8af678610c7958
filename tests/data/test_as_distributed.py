"""Undivided data, arrays, and CSV files beside the images give what the same images in folders give."""

import shutil

import numpy as np
import pytest

from dccbench.data.dataset import open_dataset, open_held_out
from dccbench.data.pack import pack
from dccbench.data.sources.names import CORRUPTIONS, EXTRA_CORRUPTIONS
from dccbench.data.sources.recognise import find_parts
from dccbench.errors import InputError
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, encode, made_up, picture, write
from tests.data.test_bad_data import refusal
from tests.data.test_layouts import assert_same, contents, expected
from tests.data.test_validation import search

ALL = made_up(train=30).train
PICTURES = made_up(train=15)
TEST = made_up(train=40, val=3).val


def bare(root, rows=ALL):
    return layouts.folders(root, Pictures([], rows), "2750")


def with_unlabelled_test(name):
    def layout(root):
        write(root / "test" / name, TEST[0][1])
        write(root / "sample_submission.csv", f"id,label\n0,{IDS[0]}\n")
        write(root / "test.csv", "id\n0\n")
        return layouts.folders(root, Pictures(ALL, []))

    return layout


def listed(root):
    rows = [
        f"{write(root / 'images' / f'{n}.jpg', file).stem},{name}\n" for n, (name, file) in enumerate(ALL)
    ]
    return write(root / "labels.csv", "id,breed\n" + "".join(rows)).parent


def packed(root):
    pack(str(bare(root / "source")), root / "pack", None, 1, lambda done, total: None)
    return root / "pack"


def parquet_with_unlabelled_test(root):
    for file in layouts.parquet(root, Pictures(ALL, TEST)).glob("data/validation*"):
        file.unlink()
    return root


@pytest.mark.parametrize(
    "layout",
    [
        lambda root: bare(root, ALL[::-1]),
        with_unlabelled_test("0.jpg"),
        with_unlabelled_test("unknown/0.jpg"),
        lambda root: layouts.metadata_csv(root, Pictures(ALL, [])),
        lambda root: layouts.webdataset(root, Pictures(ALL, [])),
        parquet_with_unlabelled_test,
        listed,
        packed,
    ],
)
def test_undivided_data_holds_out_the_same_share_of_each_class_in_every_layout(tmp_path, layout):
    root = layout(tmp_path / "data")
    dataset = open_dataset(str(root))
    assert (dataset.spec.held_out_share, np.bincount(dataset.held_out.labels).tolist()) == (0.2, [2, 2, 2])
    assert sorted(contents(dataset.train) + contents(dataset.held_out)) == expected(ALL, IDS)
    assert_same(dataset, open_dataset(str(bare(tmp_path / "reference"))))
    trial, final = search(root)
    assert_same(final, dataset)
    assert not set(contents(trial.train) + contents(trial.held_out)) & set(contents(final.held_out))
    scored = open_held_out(str(root), [dataset.spec]).held_out
    assert [pixels for _, pixels in contents(scored)] == [pixels for _, pixels in contents(dataset.held_out)]


def test_the_share_never_changes_and_keeps_copies_together(tmp_path):
    rows = [(name, encode(np.full((2, 2), n % 20, np.uint8), "PNG")) for n, name in enumerate("ab" * 20)]
    dataset = open_dataset(str(bare(tmp_path, rows)))
    assert sorted(pixels[0] for _, pixels in contents(dataset.held_out)) == [0, 0, 1, 1, 3, 3, 10, 10]


def test_eval_takes_all_of_a_folder_unless_the_run_trained_on_it(tmp_path):
    spec = open_dataset(str(root := bare(tmp_path / "pets"))).spec
    assert len(open_held_out(str(root)).held_out) == 30
    assert len(open_held_out(str(shutil.copytree(root, tmp_path / "moved")), [spec]).held_out) == 6
    assert len(open_held_out(str(bare(tmp_path / "new", PICTURES.val)), [spec]).held_out) == 6
    write(root / "2750" / IDS[0] / "more.jpg", TEST[0][1])
    with pytest.raises(InputError, match="an altered copy of the run's data"):
        open_held_out(str(root), [spec])


def test_a_held_out_split_is_never_divided_or_replaced_because_it_is_faulty(tmp_path):
    assert "has no train split" in refusal(layouts.folders(tmp_path / "a", Pictures([], ALL), "sketch-val"))
    root = parquet_with_unlabelled_test(tmp_path / "b")
    write(next(root.glob("data/test*")), "cut")
    assert "not a whole parquet file" in refusal(root)
    root = with_unlabelled_test("0.jpg")(tmp_path / "c")
    write(root / "test" / "metadata.csv", "file_name,label\n0.jpg,a\n".encode("utf-16"))
    assert "Save it as UTF-8" in refusal(root)
    assert "dev: has the classes of train" in refusal(layouts.folders(tmp_path / "e", PICTURES, "dev"))
    root = layouts.text_parquet(tmp_path / "f", PICTURES)
    (root / "val.parquet").rename(root / "dev.parquet")
    assert "dev.parquet: its name gives no split" in refusal(root)
    assert "too few distinct images" in refusal(bare(tmp_path / "d", ALL[:3]))


def kaggle(
    root,
    tables,
    folder="{split}",
    cell="{n}.jpg",
    header="image_id,label",
    row="{cell},{label}",
    unique=False,
):
    """`tables` is each split's file, as a pattern."""
    texts = {}
    for split, rows in (("train", PICTURES.train), ("val", PICTURES.val), ("test", TEST)):
        for n, (label, file) in enumerate(rows):
            facts = {"split": split, "label": label, "n": f"{split[:2]}{n}" if unique else n}
            write(root / folder.format(**facts) / f"{facts['n']}.jpg", file)
            texts.setdefault(tables.format(**facts), [header]).append(
                row.format(cell=cell.format(**facts), **facts)
            )
    for name, lines in texts.items():
        write(root / name, "\n".join(lines))
    return root


@pytest.mark.parametrize(
    "form",
    [
        {"tables": "{split}.csv"},
        {"tables": "{split}Labels.csv", "cell": "{n}", "header": "id,diagnosis"},
        {
            "tables": "{split}.csv",
            "folder": "{split}_images",
            "header": "Image Name;Target;age",
            "row": "{cell};{label};7",
        },
        {"tables": "{split}/_annotations.csv", "header": "filename,class"},
        {"tables": "{split}_labels.csv", "folder": "images", "unique": True},
        {"tables": "{split}.csv", "folder": "{label}", "cell": "{label}/{n}.jpg", "unique": True},
        {"tables": "labels.csv", "unique": True, "header": ",img,species", "row": "0,{cell},{label}"},
        {"tables": "labels.csv", "cell": "{split}\\{n}.jpg"},
        {"tables": "all.csv", "header": "id,label,split", "row": "{cell},{label},{split}"},
        {
            "tables": "all.csv",
            "folder": ".",
            "unique": True,
            "header": "id,y,Set",
            "row": "{cell},{label},{split}",
        },
    ],
    ids=str,
)
def test_csv_files_give_the_splits_and_labels(tmp_path, form, caplog):
    root = kaggle(tmp_path / "data", **form)
    assert_same(open_dataset(str(root)), open_dataset(str(layouts.folders(tmp_path / "reference", PICTURES))))
    assert sorted(contents(open_held_out(str(root)).held_out)) == expected(PICTURES.val, IDS)
    assert sorted(contents(search(root)[1].held_out)) == expected(TEST, IDS)
    assert not caplog.text


def test_class_folders_for_training_go_with_a_table_for_the_test(tmp_path):
    root = kaggle(tmp_path, "{split}.csv")
    for split in ("train", "val"):
        shutil.rmtree(root / split)
        (root / f"{split}.csv").unlink()
    dataset = open_dataset(str(layouts.folders(root, Pictures(PICTURES.train, []))))
    assert (len(dataset.train), sorted(contents(dataset.held_out))) == (15, expected(TEST, IDS))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (
            {"header": "id,breed,colour", "row": "{cell},{label},red"},
            "train.csv: has the columns id, breed, colour",
        ),
        ({"row": "{cell},"}, "train.csv: gives no image a label"),
        ({"header": "a,b"}, "train.csv: has the columns a, b"),
        ({"cell": "{n}.png"}, "train.csv: lists no image"),
        (
            {"tables": "all.csv", "header": "id,label,split", "row": "{cell},{label},2"},
            "write the split '2' as",
        ),
        ({"tables": "labels.csv"}, "line 2: 0.jpg names both"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, form, message):
    assert message in refusal(kaggle(tmp_path, **{"tables": "{split}.csv"} | form))


def test_no_image_of_a_split_is_dropped_or_takes_anothers_label(tmp_path, caplog):
    root = kaggle(tmp_path, "{split}.csv")
    (root / "train" / "1.jpg").rename(root / "train" / "new.jpg")
    assert "new.jpg: " + f"{root}/train.csv gives it no label" in refusal(root)
    assert "lists 1 images that are not there, such as 1.jpg" in caplog.text


def test_a_test_table_with_one_made_up_label_is_no_held_out_split(tmp_path):
    root = kaggle(tmp_path, "{split}.csv")
    shutil.rmtree(root / "val")
    (root / "val.csv").unlink()
    write(root / "test.csv", "id,label\n" + "".join(f"{n}.jpg,{IDS[0]}\n" for n in range(len(TEST))))
    assert open_dataset(str(root)).spec.held_out_share == 0.2


@pytest.mark.parametrize(
    ("folders", "header", "message"),
    [
        (("images", "masks"), None, "no class folders"),
        (
            ("skin_images_part_1", "skin_images_part_2"),
            "image_id,dx,age",
            "has the columns image_id, dx, age",
        ),
        (("day1", "day2"), "image_id,label,age", "labels.csv: gives other classes than the folders do"),
    ],
)
def test_folders_that_only_store_images_are_no_classes(tmp_path, folders, header, message):
    for n, (_, file) in enumerate(ALL):
        write(tmp_path / folders[n % 2] / f"{n}.jpg", file)
    rows = "".join(f"{n},{name},7\n" for n, (name, _) in enumerate(ALL))
    if header:
        write(tmp_path / "labels.csv", f"{header}\n{rows}")
    assert message in refusal(tmp_path)
    write(tmp_path / "train.csv", f"id,label,age\n{rows}")
    assert open_dataset(str(tmp_path)).spec.classes == IDS


def test_class_folders_may_have_dots_and_a_table_that_agrees(tmp_path):
    names = ("001.Black_footed_Albatross", "Bugatti Veyron 16.4 Coupe 2009", "cat_images")
    root = bare(tmp_path, made_up(names, train=30).train) / "2750"
    rows = [f"{file.name},{names.index(file.parent.name)}\n" for file in root.glob("*/*")]
    write(root / "labels.csv", "file,label\n" + "".join(rows))
    assert open_dataset(str(root)).spec.classes == names


PIXELS = np.stack([np.asarray(picture(n, 6, 6)) for n in range(21)])
LABELS = np.arange(21) % 3
SPLITS = {"train": slice(12), "val": slice(12, 18), "test": slice(18, 21)}


def medmnist(file, pixels=PIXELS, labels=LABELS[:, None], names=("{}_images", "{}_labels")):
    arrays = {
        name.format(split): array[rows]
        for split, rows in SPLITS.items()
        for name, array in zip(names, (pixels, labels), strict=True)
    }
    file.parent.mkdir(exist_ok=True)
    if file.suffix:
        np.savez_compressed(file, **arrays)
        return file
    file.mkdir()
    for name, array in arrays.items():
        np.save(file / name, array)
    return file


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("toy.npz", {}),
        ("toy", {}),
        ("toy.npz", {"pixels": PIXELS[..., 0]}),
        (
            "toy.npz",
            {"pixels": PIXELS.transpose(0, 3, 1, 2), "labels": LABELS * 1.0, "names": ("x_{}", "y_{}")},
        ),
    ],
)
def test_arrays_give_what_their_images_in_folders_give(tmp_path, name, form):
    file = medmnist(tmp_path / "data" / name, **form)
    pixels = PIXELS[..., 0] if form.get("pixels", PIXELS).ndim == 3 else PIXELS
    rows = [(str(label), encode(image.copy(), "PNG")) for label, image in zip(LABELS, pixels, strict=True)]
    reference = open_dataset(str(layouts.folders(tmp_path / "reference", Pictures(rows[:12], rows[12:18]))))
    for path in (file, file.parent):
        assert_same(open_dataset(str(path)), reference)
    assert sorted(contents(search(file)[1].held_out)) == expected(rows[18:], "012")


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"labels": np.ones((21, 14), int)}, "of shape (6, 14). Give each image one class number"),
        ({"labels": LABELS - 1}, "counting from 0"),
        ({"pixels": np.zeros((21, 6, 6, 6), np.uint8)}, "is uint8 of shape (6, 6, 6, 6)"),
        ({"pixels": PIXELS / 255}, "is float64"),
        ({"labels": LABELS.astype(object)}, "not an array of numbers"),
        ({"names": ("{}_a", "{}_b")}, "has the arrays train_a, train_b"),
    ],
)
def test_other_arrays_are_refused(tmp_path, form, message):
    assert message in refusal(medmnist(tmp_path / "toy.npz", **form))


def test_a_cut_npz_is_named(tmp_path):
    file = medmnist(tmp_path / "toy.npz")
    assert "toy.npz: not a whole .npz file" in refusal(write(file, file.read_bytes()[:-50]))


def test_corruptions_are_found_and_serve_eval_alone(tmp_path):
    for name, array in {"fog": PIXELS, "snow": PIXELS, "labels": LABELS}.items():
        np.save(write(tmp_path / "cifar-c" / "README", "").with_name(name), array)
    names = ["blur/zoom/1", "blur/zoom/2", "fog/1"]
    for name in names:
        layouts.folders(tmp_path / "imagenet-c", Pictures([], TEST), name)
    for root, parts in ((tmp_path / "cifar-c", ["fog.npy", "snow.npy"]), (tmp_path / "imagenet-c", names)):
        assert find_parts(root) == [root / part for part in parts]
        assert "which only eval takes together" in refusal(root)
    assert "has no train split" in refusal(tmp_path / "cifar-c" / "fog.npy")
    others = [
        medmnist(tmp_path / "arrays"),
        bare(tmp_path / "bare"),
        layouts.tiny_imagenet(tmp_path / "tiny", PICTURES),
    ]
    assert [find_parts(root) for root in others] == [[]] * 3


@pytest.mark.parametrize("as_arrays", [False, True])
def test_the_extra_corruptions_are_left_out_where_the_standard_ones_are_all_there(tmp_path, as_arrays):
    def add(name):
        if as_arrays:
            np.save(tmp_path / "labels", LABELS)
            np.save(tmp_path / name, PIXELS)
            return tmp_path / f"{name}.npy"
        return layouts.folders(tmp_path, Pictures([], TEST), f"kind/{name}/3") / "kind" / name / "3"

    extra, standard = [*map(add, EXTRA_CORRUPTIONS)], [*map(add, CORRUPTIONS[:14])]
    assert set(find_parts(tmp_path)) == {*extra, *standard}
    assert {add(CORRUPTIONS[14]), *standard} == set(find_parts(tmp_path))


def test_a_runs_training_images_are_not_scored_through_their_arrays_own_path(tmp_path):
    (root := tmp_path / "toy").mkdir()
    np.save(root / "images", PIXELS)
    np.save(root / "labels", LABELS)
    spec = open_dataset(str(root)).spec
    assert len(open_held_out(str(root / "images.npy"), [spec]).held_out) == spec.held_out_images
