"""A search's trials see validation images alone, and the same ones in every layout."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from dccbench.data.dataset import open_dataset
from dccbench.data.pack import pack
from dccbench.data.validation import open_for_search, reopen
from dccbench.errors import InputError
from dccbench.records.folder import read_runs
from dccbench.spec.model import ModelSpec
from dccbench.spec.run import PretrainedSpec, RunSpec
from dccbench.spec.suite import load_suite
from dccbench.study.init import Init
from dccbench.study.leaks import check_data
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, encode, made_up, picture, write
from tests.data.test_layouts import assert_same, contents, expected
from tests.support import FIXTURES, succeed

PICTURES = made_up(train=30)
TEST = made_up(train=40, val=9).val


def search(root, share=0.2):
    trial, final = open_for_search(str(root), share)
    for dataset in (trial, final):
        assert_same(reopen(str(root), dataset.spec), dataset)
    return trial, final


def packed(source, out):
    pack(str(source), out, None, 1, lambda done, total: None)
    return out


def three_splits(root, layout, test=TEST):
    """Write the data a second time with the test images held out, and move those over."""
    layout(root / "data", PICTURES)
    other = layout(root / "other", Pictures(PICTURES.train, test))
    for file in [file for file in other.rglob("*") if file.is_file()]:
        if "val" in (name := str(file.relative_to(other))):
            write(
                root / "data" / name.replace("validation", "test").replace("val", "test"), file.read_bytes()
            )
    (root / "data" / "data" / "test-00000-of-00001.parquet").unlink(missing_ok=True)
    return root / "data"


@pytest.mark.parametrize("layout", layouts.IMAGENET_LAYOUTS + layouts.TEXT_LAYOUTS)
def test_every_layout_sets_the_same_images_aside(tmp_path, layout):
    """Several of these have a test split without labels, which is of no use."""
    root = layout(tmp_path / "data", PICTURES)
    trial, final = search(root)
    assert sorted(contents(trial.train) + contents(trial.held_out)) == expected(PICTURES.train, IDS)
    assert (trial.spec.validation, trial.spec.train_images, trial.spec.held_out_images) == (0.2, 24, 6)
    backwards = Pictures(PICTURES.train[::-1], PICTURES.val)
    assert_same(trial, search(layouts.folders(tmp_path / "reference", backwards))[0])
    assert final.spec == open_dataset(str(root)).spec


def test_the_slice_of_the_digits_is_stratified_and_never_changes():
    trial, final = search("digits", 0.1)
    aside = np.bincount(trial.held_out.labels)
    assert aside.sum() == 144
    assert np.abs(aside - 0.1 * np.bincount(final.train.labels)).max() < 1
    assert trial.spec.fingerprint.startswith("ff56ca790f87f874")
    assert open_for_search("digits", 0.2)[0].spec.fingerprint != trial.spec.fingerprint


def test_a_trial_does_not_depend_on_the_test_split_or_read_its_images(tmp_path):
    trial, final = search(layouts.folders(tmp_path / "a" / "data", PICTURES, "test"))
    root = layouts.folders(tmp_path / "b" / "data", Pictures(PICTURES.train, TEST[:2]), "test")
    other_trial, other_final = search(root)
    assert other_trial.spec == trial.spec
    assert other_final.spec.fingerprint != final.spec.fingerprint
    for file in root.glob("test/*/*"):
        file.write_text("no image")
    assert_same(reopen(str(root), trial.spec), trial)


@pytest.mark.parametrize("one_size", [True, False])
def test_copies_stay_on_one_side(tmp_path, one_size):
    rows = [(IDS[n % 2], encode(picture(n, 40 + (0 if one_size else n)))) for n in range(20)]
    trial, _ = search(layouts.folders(tmp_path, Pictures(rows + rows[:14], rows[:2])), 0.5)
    assert not set(contents(trial.train)) & set(contents(trial.held_out))
    assert max(Counter(contents(trial.held_out)).values()) == 2
    assert len(trial.held_out) in (15, 16, 17)


def test_a_lone_image_and_one_with_two_labels_stay_in_training(tmp_path):
    rows = [(IDS[n % 2], encode(picture(n))) for n in range(20)]
    kept = [(IDS[2], encode(picture(30))), *((IDS[1 - n % 2], rows[n][1]) for n in range(4)), *rows[:4]]
    trial, _ = search(layouts.folders(tmp_path, Pictures(rows[4:] + kept, rows[:2])), 0.8)
    assert sorted(contents(trial.train)) == expected(kept, IDS)


@pytest.mark.parametrize("share", [0.003, 0.997])
def test_a_share_that_leaves_a_side_too_small_is_refused(share):
    with pytest.raises(InputError, match=r"1,437 training.* 10 classes. Choose a share from 0.007 to 0.993"):
        open_for_search("digits", share)


def test_nothing_but_copies_is_refused(tmp_path):
    with pytest.raises(InputError, match="too many exact copies"):
        search(layouts.folders(tmp_path, Pictures(PICTURES.train[:3] * 10, PICTURES.val)))


@pytest.mark.parametrize(
    "layout",
    [
        layouts.folders,
        layouts.metadata_csv,
        layouts.parquet,
        layouts.text_parquet,
        layouts.saved_to_disk,
        layouts.webdataset,
    ],
)
def test_with_three_splits_trials_get_validation_and_final_runs_get_test(tmp_path, layout, caplog):
    root = three_splits(tmp_path, layout)
    usual = open_dataset(str(root))
    assert_same(usual, open_dataset(str(layouts.folders(tmp_path / "two", PICTURES))))
    trial, final = search(root)
    assert (trial.spec.validation, final.spec.validation) == ("own", None)
    assert contents(trial.train) == contents(final.train) == contents(usual.train)
    assert contents(trial.held_out) == contents(usual.held_out)
    assert sorted(contents(final.held_out)) == expected(TEST, IDS)
    assert len({dataset.spec.fingerprint for dataset in (trial, final, usual)}) == 3
    check_data(final, trial, [])
    assert "not used" not in caplog.text
    for ours, from_pack in zip((trial, final), search(packed(root, tmp_path / "pack")), strict=True):
        assert_same(from_pack, ours)
    assert search(three_splits(tmp_path / "again", layout, TEST[:6]))[0].spec == trial.spec


@pytest.mark.parametrize(
    ("validation", "message"), [(TEST, "are test images"), (PICTURES.train[:6], "are training images")]
)
def test_a_validation_split_that_repeats_another_is_refused(tmp_path, validation, message):
    layouts.folders(tmp_path, Pictures(PICTURES.train, validation))
    trial, final = search(layouts.folders(tmp_path, Pictures([], TEST), "test"))
    with pytest.raises(InputError, match=f"{message}.*Remove the validation split"):
        check_data(final, trial, [])
    shutil.rmtree(tmp_path / "val")
    trial, final = search(tmp_path)
    check_data(final, trial, [])


def test_starting_weights_must_not_have_trained_on_the_validation_images(tmp_path):
    def data(name, pictures):
        return open_dataset(str(layouts.folders(tmp_path / name, pictures))).spec

    def run(on, init=None):
        model = ModelSpec(name="net", label="", architecture="gfnet")
        return RunSpec(suite="", model=model, seed=0, budget=load_suite("demo").budget, data=on, init=init)

    def is_refused(start, searched):
        try:
            check_data(searched[1], searched[0], [Init(start, tmp_path, None)])
        except InputError as error:
            return "was trained on the images" in str(error)
        return False

    pictures = made_up("abc", train=60)
    own = Pictures(pictures.train[:30], pictures.val)
    searched = trial, final = search(layouts.folders(tmp_path / "own", own))
    alike = data("alike", Pictures(pictures.train[30:], pictures.val))
    published = PretrainedSpec(source="timm", name="net.in1k", sha256="")
    seen = [
        run(final.spec),
        run(data("other test split", Pictures(own.train, own.val[:3]))),
        run(final.spec.model_copy(update={"train_fingerprint": None})),
        run(search(tmp_path / "own", 0.5)[0].spec),
        run(alike, init=run(final.spec)),
    ]
    assert [is_refused(start, searched) for start in seen] == [True] * 5
    assert [is_refused(start, searched) for start in (run(alike), run(trial.spec), published)] == [False] * 3
    assert is_refused(published, search(layouts.folders(tmp_path / "imagenet", PICTURES)))
    assert not is_refused(published, search(three_splits(tmp_path, layouts.folders)))


def test_a_test_split_without_labels_is_passed_over(tmp_path):
    folders, shards = layouts.folders(tmp_path / "a", PICTURES), layouts.webdataset(tmp_path / "b", PICTURES)
    write(folders / "test" / "unknown" / "0.jpg", TEST[0][1])
    write(shards / "imagenet1k-test-0000.tar", layouts.tar_bytes([("0.cls", b"-1"), ("0.jpg", TEST[0][1])]))
    assert [search(root)[0].spec.validation for root in (folders, shards)] == [0.2, 0.2]


def test_packing_again_adds_the_test_split_but_never_replaces_it(tmp_path):
    root = three_splits(tmp_path, layouts.folders)
    out = tmp_path / "pack"
    assert "45 images in 3 files" in succeed("data", "pack", root, "--out", out).out
    layouts.as_version_1(out)
    assert search(out)[0].spec.validation == 0.2
    assert len(search(packed(root, out))[1].held_out) == 9
    write(root / "test" / IDS[0] / "new.jpg", encode(picture(99)))
    with pytest.raises(InputError, match="holds a pack of other data"):
        packed(root, out)


def test_a_faulty_test_split_stops_a_search_but_not_a_pack(tmp_path, caplog):
    root = three_splits(tmp_path, layouts.folders)
    write(root / "test" / "novel" / "0.jpg", TEST[0][1])
    with pytest.raises(InputError, match="has no class novel"):
        search(root)
    assert len(open_dataset(str(packed(root, tmp_path / "pack"))).held_out) == 6
    assert "The test split is left out" in caplog.text


def test_a_version_1_test_split_still_opens(tmp_path):
    root = shutil.copytree(FIXTURES / "v1" / "pack", tmp_path / "pack")
    shutil.copytree(FIXTURES / "test-split-v1", root, dirs_exist_ok=True)
    trial, final = search(root)
    assert (trial.spec.validation, final.held_out.labels.tolist()) == ("own", [0, 1, 2])


def searched(tmp_path, data):
    """Return a finished search's first trial, and its final run."""
    budget = ("--set", "steps=2", "--set", "batch_size=8", "--search", "lr=1e-3,2e-3")
    suite = FIXTURES / "v1" / "runs-and-files" / "suite.toml"
    succeed("run", suite, "--seeds", 0, "--data", data, *budget, "--out", tmp_path / "out")
    runs = read_runs(tmp_path / "out")
    return (next(run for run in runs if run.spec.is_trial == wanted) for wanted in (True, False))


@pytest.mark.slow
def test_readers_of_a_final_run_take_the_test_split_and_pass_over_trials(tmp_path):
    root = three_splits(tmp_path, layouts.folders)
    trial, final = searched(tmp_path, root)
    assert (trial.result.evaluated, final.result.evaluated, final.result.format_version) == (6, 9, 4)
    for run in (trial, final):
        scored = json.loads(succeed("eval", run.folder, "--data", root, "--json").out)
        assert (scored["evaluated"], scored["top1"]) == (run.result.evaluated, run.result.top1)
    (row,) = json.loads(succeed("eval", tmp_path / "out", "--data", root, "--json").out)
    assert (row["run"], row["evaluated"]) == (final.folder.name, 9)
    unlabelled_test = layouts.tiny_imagenet(tmp_path / "tiny", PICTURES)
    assert "on 6 images" in succeed("eval", final.folder, "--data", unlabelled_test).out


@pytest.mark.slow
def test_eval_says_that_a_trial_was_scored_on_other_images(tmp_path):
    trial, final = searched(tmp_path, "digits")
    assert "is a search's trial" in succeed("eval", trial.folder, "--data", "digits").err
    assert "trial" not in succeed("eval", final.folder, "--data", "digits").err
