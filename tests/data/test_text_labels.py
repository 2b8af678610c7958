"""Labels in a metadata file or a text column, as people save them."""

import json
import re

import pyarrow as pa
import pytest

from dccbench.data.dataset import open_dataset, open_source
from dccbench.data.pack import pack
from dccbench.data.sources.columns import find_columns
from dccbench.errors import InputError
from dccbench.study.leaks import check_data
from tests.data import layouts
from tests.data.layouts import made_up, write

FRUIT = ("apple", "fig", "pear")


@pytest.fixture
def file(tmp_path):
    return layouts.metadata_csv(tmp_path, made_up(FRUIT)) / "train" / "metadata.csv"


def as_spreadsheet(text):
    rows = [line.split(",") for line in text.replace("file_name", "File Name").splitlines()]
    lines = [f'{number};"{label} ";.\\{image};' for number, (image, label) in enumerate(rows)]
    return "\ufeff" + "\r\n".join(["Fruit, labelled;;;", ";;;", *lines, ";;;"]).replace(".\\File", "File")


@pytest.mark.parametrize(
    "resave",
    [
        as_spreadsheet,
        lambda text: text.replace(",", "\t").replace("\n", "\r"),
        lambda text: text.replace(",", ", ") * 2,
    ],
)
def test_any_usual_csv_reads_the_same(tmp_path, file, resave, caplog):
    clean = open_dataset(str(tmp_path)).spec
    write(file, resave(file.read_text()))
    assert open_dataset(str(tmp_path)).spec == clean
    assert not caplog.text


@pytest.mark.parametrize(
    ("resave", "message"),
    [
        (lambda text: text.replace("label", "caption"), "has the columns file_name, caption. Name the one"),
        (lambda text: text.replace("\n3.JPEG,pear", ""), "gives it no label.*the file_name 3.JPEG"),
        (lambda text: text.replace("\n3.JPEG,pear", "\n3.JPEG"), "gives it no label"),
        (lambda text: text.replace("\n3.JPEG,pear", "\n3.JPEG,NaN"), "gives it no label"),
        (lambda text: text.replace("\n3.JPEG,pear", "\n3.JPEG,#DIV/0!"), "gives it no label"),
        (lambda text: text + "3.JPEG,fig", "line 14: 3.JPEG is 'fig' here and 'pear' above"),
        (
            lambda text: text.replace("\n3.JPEG,pear", "\n3.JPEG,pear, ripe"),
            "line 10: more cells.*Put quotes",
        ),
        (lambda text: text.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_csv_is_explained(tmp_path, file, resave, message):
    write(file, resave(file.read_text()))
    with pytest.raises(InputError, match=f"{re.escape(str(file))}.*{message}"):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize("line", ["[1]", "7", "{", '{"file_name": "a.jpg", "label": NaN}', "[" * 9999])
def test_a_faulty_json_line_is_named(tmp_path, line):
    file = layouts.metadata_jsonl(tmp_path, made_up()) / "metadata.jsonl"
    write(file, file.read_text() + line)
    with pytest.raises(InputError, match=r"metadata\.jsonl, line 19"):
        open_dataset(str(tmp_path))


def test_an_absent_image_is_reported_and_a_second_spelling_refused(tmp_path, file, caplog):
    write(file, file.read_text() + "gone.JPEG,fig")
    assert len(open_dataset(str(tmp_path)).train) == 12
    assert "lists 1 images that are not there" in caplog.text
    write(file, file.read_text().replace("\n3.JPEG,pear", "\n3.JPEG,Pear"))
    with pytest.raises(InputError, match="'Pear' and 'pear' differ only in capitals"):
        open_dataset(str(tmp_path))
    assert open_source(str(layouts.metadata_csv(tmp_path / "letters", made_up("Aa")))).classes == ("A", "a")


LOOK_ALIKES = [
    "é\xa0b",
    "é\u202fb",
    "é  b",
    "é\u3000\uff42",
    "\u200bé b",
    "é b\u2060",
    "e\u0301 b",
    "é\u2800b",
]


@pytest.mark.parametrize("layout", [layouts.folders, *layouts.TEXT_LAYOUTS])
def test_labels_that_look_alike_are_one_class(tmp_path, layout):
    clean = made_up(("é b", "é a"), train=16, val=16)
    odd = layouts.Pictures(
        *(
            [(LOOK_ALIKES[n // 2] if name == "é b" else name, file) for n, (name, file) in enumerate(rows)]
            for rows in (clean.train, clean.val)
        )
    )
    odd.train = odd.train[:8] + clean.train[8:]
    found, right = (
        open_dataset(str(layout(tmp_path / name, each))) for name, each in (("odd", odd), ("clean", clean))
    )
    assert (found.spec.classes, found.spec.fingerprint) == (("é a", "é b"), right.spec.fingerprint)


def test_look_alikes_are_joined_among_numbers_shards_and_older_packs(tmp_path, monkeypatch):
    assert open_source(str(layouts.metadata_csv(tmp_path / "a", made_up(("0", "1", "\u200b1"))))).classes == (
        "0",
        "1",
    )
    names = ("owl", "red fox", "red\xa0fox")
    members = [
        (f"{n}.{kind}", part)
        for n, (name, file) in enumerate(made_up(names).val)
        for kind, part in (("cls", name.encode()), ("jpg", file))
    ]
    write(tmp_path / "b" / "val.tar", layouts.tar_bytes(members))
    assert open_source(str(tmp_path / "b")).classes == names[:2]
    with monkeypatch.context() as patch:
        patch.setattr("dccbench.data.classes.plain", str)
        pack(
            str(layouts.metadata_csv(tmp_path / "c", made_up(names))),
            tmp_path / "pack",
            None,
            1,
            lambda *_: None,
        )
        assert open_source(str(tmp_path / "pack")).classes == names
    assert open_source(str(tmp_path / "pack")).classes == names[:2]


def test_a_name_with_one_spelling_keeps_its_place_in_the_order(tmp_path):
    names = ("red hen", "red\xa0fox")
    assert open_source(str(layouts.metadata_csv(tmp_path, made_up(names)))).classes == names


@pytest.mark.parametrize("layout", layouts.TEXT_LAYOUTS)
def test_numbers_are_a_stored_order_and_words_are_not(tmp_path, layout):
    source = open_source(str(layout(tmp_path / "numbers", made_up(("10", "2.0", "0")))))
    assert (source.classes, source.stored_order) == (("0", "2", "10"), tuple(map(str, range(11))))
    assert open_source(str(layout(tmp_path / "words", made_up(FRUIT)))).stored_order is None


def test_class_folders_name_the_classes_and_a_file_that_disagrees_is_refused(tmp_path, caplog):
    root = layouts.folders(tmp_path, made_up(FRUIT))
    images = sorted(path.relative_to(root / "val") for path in root.glob("val/*/*"))

    def relabel(label_of, prefix=""):
        rows = [json.dumps({"file_name": f"{prefix}{path}", "label": label_of(path)}) for path in images]
        write(root / "val" / "metadata.jsonl", "\n".join(rows))
        return open_source(str(root / "val"))

    assert relabel(lambda path: FRUIT.index(path.parent.name)).classes == FRUIT
    assert not caplog.text
    with pytest.raises(InputError, match="move the folders into one named images"):
        relabel(lambda path: int(path.stem) % 2)
    for name in FRUIT:
        (root / "val" / "images").mkdir(exist_ok=True)
        (root / "val" / name).rename(root / "val" / "images" / name)
    assert relabel(lambda path: int(path.stem) % 2, "images/").classes == ("0", "1")


def test_the_images_folder_may_have_any_name_and_the_path_any_spelling(tmp_path, file, caplog):
    clean = open_dataset(str(tmp_path)).spec
    for split in (tmp_path / "train", tmp_path / "val"):
        (split / "imgs").mkdir()
        for image in split.glob("*.JPEG"):
            image.rename(split / "imgs" / image.name)
        write(split / file.name, re.sub(r"(\d+\.JPEG)", r"imgs/\1", (split / file.name).read_text()))

    assert open_dataset(f"{tmp_path}/train/..").spec == clean
    assert not caplog.text


def test_data_with_one_class_is_not_trained_on(tmp_path):
    with pytest.raises(InputError, match="one class, imgs"):
        check_data(open_dataset(str(layouts.folders(tmp_path, made_up(["imgs"])))), None, [])


def test_a_label_column_of_text_comes_before_a_category_of_numbers(tmp_path):
    image = pa.struct([("bytes", pa.binary())])
    schema = pa.schema([("image", image), ("category", pa.int64()), ("label", pa.string())])
    assert find_columns(tmp_path, schema) == ("image", "label")


def test_an_unpacked_test_set_is_found_whatever_its_name(tmp_path):
    layouts.folders(tmp_path, layouts.Pictures([], made_up(FRUIT).val), "imagenetv2-format-val")
    assert open_source(str(tmp_path), with_train=False).classes == FRUIT
