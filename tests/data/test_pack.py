import json
import shutil

import pyarrow.feather
import pytest

from dccbench.data.dataset import open_dataset, open_source
from dccbench.data.pack import pack
from dccbench.errors import InputError
from tests.data import layouts
from tests.data.layouts import IDS, as_version_1, encode, made_up, picture, write
from tests.support import FIXTURES, start


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("dccbench.data.pack.SHARD_IMAGES", 5)
    return layouts.folders(tmp_path / "source", made_up())


def run(source, out, short_side=None, workers=1, on_progress=lambda done, total: None):
    pack(str(source), out, short_side, workers, on_progress)
    return out


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def stop_after(images):
    def on_progress(done, total):
        if done > images:
            raise KeyboardInterrupt

    return on_progress


def test_a_pack_keeps_the_files_and_the_fingerprint(source, tmp_path):
    out = run(source, tmp_path / "pack", workers=3)
    assert open_dataset(str(out)).spec.fingerprint == open_dataset(str(source)).spec.fingerprint
    rows = [row for file in out.glob("train-*") for row in pyarrow.feather.read_table(file).to_pylist()]
    assert sorted((IDS[row["label"]], row["image"]) for row in rows) == sorted(made_up().train)


def test_resizing_shrinks_the_short_side_and_marks_the_data_for_good(source, tmp_path):
    small = run(source, tmp_path / "small", 31)
    dataset = open_dataset(str(small))
    assert {min(dataset.train.image(index).size) for index in range(12)} == {30, 31}
    assert dataset.spec.fingerprint != open_dataset(str(source)).spec.fingerprint
    again = open_dataset(str(run(small, tmp_path / "again"))).spec
    assert (again.resized_to, again.fingerprint) == (31, dataset.spec.fingerprint)


def test_an_interrupted_pack_is_unusable_and_resumes_to_the_same_bytes(source, tmp_path):
    out = tmp_path / "pack"
    with pytest.raises(KeyboardInterrupt):
        run(source, out, 20, on_progress=stop_after(10))
    with pytest.raises(InputError, match="unfinished"):
        open_dataset(str(out))
    write(out / ".train-00002.arrow.partial", "left by a kill")
    progress = []
    run(source, out, 20, on_progress=lambda done, total: progress.append(done))
    assert progress == [12, 17, 18]
    assert files(out) == files(run(source, tmp_path / "unbroken", 20, workers=3))


def test_resuming_rewrites_shards_whose_source_or_size_changed(source, tmp_path):
    out = tmp_path / "pack"
    with pytest.raises(KeyboardInterrupt):
        run(source, out, 20, on_progress=stop_after(10))
    with pytest.raises(KeyboardInterrupt):
        run(source, out, on_progress=stop_after(5))
    write(source / "train" / IDS[0] / "2.JPEG", encode(picture(99)))
    assert files(run(source, out)) == files(run(source, tmp_path / "unbroken"))


def test_a_bad_image_stops_the_pack_until_it_is_mended(source, tmp_path):
    bad = write(source / "val" / IDS[2] / "bad.jpg", "no image")
    with pytest.raises(InputError, match=r"bad\.jpg"):
        run(source, tmp_path / "pack")
    bad.unlink()
    assert len(open_dataset(str(run(source, tmp_path / "pack"))).held_out) == 6


def test_a_finished_pack_is_left_alone_mended_but_never_replaced(source, tmp_path):
    out = run(source, tmp_path / "pack")
    before = files(out)
    run(source, out, on_progress=stop_after(0))
    with pytest.raises(InputError, match="holds a pack of other data"):
        run(source, out, 20)
    (out / "train-00001.arrow").unlink()
    assert files(run(source, out)) == before


def test_a_second_packer_is_kept_out(source, tmp_path):
    others = []

    def start_another(done, total):
        if not others:
            others.append(start("data", "pack", source, "--out", tmp_path / "pack"))
            assert "another process is packing" in others[0].communicate(timeout=120)[0]

    run(source, tmp_path / "pack", on_progress=start_another)
    assert others[0].returncode == 2


def test_a_pack_that_recorded_cra_is_still_that_of_its_source(tmp_path, monkeypatch):
    source = layouts.folders(tmp_path / "source", made_up(("couch", "cra", "crocodile")))
    with monkeypatch.context() as patch:
        patch.setattr("dccbench.data.classes.standard_names", tuple)
        before = files(run(source, tmp_path / "pack"))
    assert b'"cra"' in before["pack.json"]
    again = files(run(source, tmp_path / "pack"))
    assert again | {"pack.json": b""} == before | {"pack.json": b""}
    assert open_source(str(tmp_path / "pack")).classes[1] == "crab"


def test_other_folders_are_not_written_to(source, tmp_path):
    with pytest.raises(InputError, match="holds other files"):
        run(source, write(tmp_path / "mine" / "thesis.tex", "").parent)
    with pytest.raises(InputError, match="inside the data"):
        run(source, source / "train" / "pack")


def test_only_the_packs_own_files_are_replaced_or_deleted(source, tmp_path):
    out = tmp_path / "pack"
    with pytest.raises(KeyboardInterrupt):
        run(source, out, on_progress=stop_after(5))
    names = ["notes-1.arrow", "test-00000.arrow", ".thesis.partial", "stored-order.json", "train-00002.arrow"]
    mine = [write(out / name, "mine") for name in names]
    with pytest.raises(InputError, match=r"train-00002\.arrow: was not written by"):
        run(source, out)
    assert mine.pop().rename(tmp_path / "moved").read_text() == "mine"
    assert len(open_dataset(str(run(source, out))).train) == 12
    assert [file.read_text() for file in mine] == ["mine"] * 4


def test_a_version_1_pack_still_opens():
    """Made from synthetic pixels by the first release. Its bytes and this fingerprint must never change."""
    spec = open_dataset(str(FIXTURES / "v1" / "pack")).spec
    assert (spec.classes, spec.train_images, spec.held_out_images) == (IDS, 6, 3)
    assert spec.fingerprint == "213a2d32b5bc20272c74691b8ef25fde6b2fe98c0dc349e2aff949a342f3c0ab"


def test_a_version_2_pack_still_opens():
    source = open_source(str(FIXTURES / "pack-v2"))
    assert (source.classes, source.stored_order, source.has_spare_test) == (("a", "b"), ("b", "a"), True)
    test = open_source(str(FIXTURES / "pack-v2"), test=True).held_out
    assert (len(source.train), len(source.held_out), test.labels.tolist()) == (4, 2, [1])


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    manifest = shutil.copytree(FIXTURES / "v1" / "pack", tmp_path / "pack") / "pack.json"
    write(manifest, json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(InputError, match="Upgrade dccbench"):
        open_dataset(str(manifest.parent))


def test_the_sources_own_numbering_survives_sorting_and_packing(source, tmp_path):
    order = ("pear", "unused", "apple", "fig")
    numbered = layouts.parquet(tmp_path / "parquet", made_up(("apple", "fig", "pear")), order)
    for root in (numbered, run(numbered, tmp_path / "pack")):
        opened = open_source(str(root))
        assert (opened.classes, opened.stored_order) == (("apple", "fig", "pear"), order)
    as_version_1(tmp_path / "pack")
    assert open_source(str(tmp_path / "pack")).stored_order is None
    assert open_source(str(run(numbered, tmp_path / "pack"))).stored_order == order
    for root in (source, run(source, tmp_path / "pack of folders")):
        assert open_source(str(root)).stored_order is None


def test_a_version_1_stored_order_still_opens(tmp_path):
    root = shutil.copytree(FIXTURES / "v1" / "pack", tmp_path / "pack")
    assert open_source(str(root)).stored_order is None
    shutil.copy(FIXTURES / "stored-order-v1" / "stored-order.json", root)
    assert open_source(str(root)).stored_order == (IDS[2], IDS[0], IDS[1])
