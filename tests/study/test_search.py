"""A search, from its command to its tables."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import dccbench
from dccbench.records.folder import read_runs
from dccbench.records.study import read_studies
from tests.support import outcome, read_csv, statuses, succeed

pytestmark = pytest.mark.slow

SUITE = """
models = ["dccnet_nano", {model = "gfnet_nano", name = "shallow", arguments = {depth = 1}}]
seeds = [1, 2]
against = ["dccnet_nano"]
cpu_threads = 1
budget = {image_size = 8, batch_size = 32, steps = 12, lr = 1e-3, min_lr = 1e-5, precision = "fp32"}
search = {lr = [1e-6, 5e-3, 1e12], validation = 0.25}
"""


def write_digits(root, shift_test_labels=0):
    digits = load_digits()
    for index in range(300):
        is_test = index >= 240
        label = (digits.target[index] + is_test * shift_test_labels) % 10
        path = root / ("test" if is_test else "train") / str(label) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[index] * 15).astype(np.uint8)).save(path)
    return root


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    root = tmp_path_factory.mktemp("search")
    (root / "mine.toml").write_text(SUITE)
    command = ("run", root / "mine.toml", "--data", write_digits(root / "images"))
    succeed(*command, "--out", root / "out")
    return command, root / "out"


@pytest.fixture
def copied(searched, tmp_path):
    return searched[0], shutil.copytree(searched[1], tmp_path / "out")


def written(out):
    return {
        path: path.stat().st_mtime_ns
        for name in ("result", "failure")
        for path in out.glob(f"runs/*/{name}.json")
    }


def test_each_models_best_trial_trains_on_the_whole_split_for_each_seed(searched):
    _, out = searched
    trials, runs = read_csv(out / "tables" / "search.csv"), read_runs(out)
    assert sorted((row["model"], float(row["lr"])) for row in trials) == [
        (model, lr) for model in ("dccnet_nano", "shallow") for lr in (1e-6, 5e-3, 1e12)
    ]
    assert {float(row["lr"]) for row in trials if row["chosen"].lower() == "true"} == {5e-3}
    assert {run.result.evaluated for run in runs if run.spec.is_trial and run.result} == {60}
    assert {run.spec.data.train_images for run in runs if run.spec.is_trial} == {180}
    finals = [run.spec for run in runs if not run.spec.is_trial]
    assert sorted((spec.model.name, spec.seed) for spec in finals) == [
        (model, seed) for model in ("dccnet_nano", "shallow") for seed in (1, 2)
    ]
    assert {(spec.data.train_images, spec.budget.lr, spec.budget.min_lr) for spec in finals} == {
        (240, 5e-3, 5e-5)
    }
    summary = read_csv(out / "tables" / "summary.csv")
    assert [(row["seeds"], float(row["lr"])) for row in summary] == [("2", 5e-3)] * 2
    (compared,) = read_csv(out / "tables" / "comparisons.csv")
    assert (compared["model"], compared["against"]) == ("shallow", "dccnet_nano")


def test_a_trial_that_diverged_is_finished_and_is_not_tried_again(copied):
    command, out = copied
    assert sum(run.has_lost for run in read_runs(out)) == 2
    assert {status["state"] for status in statuses(out)} == {"finished"}
    before = written(out)
    succeed(*command, "--out", out)
    assert written(out) == before


def test_changing_every_test_label_changes_nothing_in_the_search(searched, tmp_path):
    (*command, _), out = searched
    succeed(*command, write_digits(tmp_path / "images", shift_test_labels=1), "--out", tmp_path / "out")
    ours, theirs = (folder / "tables" for folder in (out, tmp_path / "out"))
    assert (ours / "search.csv").read_text() == (theirs / "search.csv").read_text()
    scores = [[row["top1"] for row in read_csv(tables / "summary.csv")] for tables in (ours, theirs)]
    assert scores[0] != scores[1]


def test_a_wider_grid_trains_only_what_is_new_and_replaces_the_narrower(copied):
    command, out = copied
    before = written(out)
    succeed(*command, "--out", out, "--search", "lr=1e-7,1e-6,5e-3,1e12")
    after = written(out)
    assert before.items() <= after.items()
    new = [json.loads(path.read_text())["spec"]["budget"]["lr"] for path in after.keys() - before.keys()]
    assert new == [1e-7, 1e-7]
    assert (len(read_csv(out / "tables" / "search.csv")), len(read_csv(out / "tables" / "summary.csv"))) == (
        8,
        2,
    )


def test_a_further_seed_joins_the_study_and_repeats_no_trial(copied):
    command, out = copied
    before = written(out)
    succeed(*command, "--out", out, "--models", "shallow", "--seeds", "3")
    assert len(written(out).keys() - before.keys()) == 1
    (study,) = read_studies([out])
    seeds = {arm.model.name: list(arm.settings[0].runs) for arm in study.arms}
    assert seeds == {"dccnet_nano": [1, 2], "shallow": [1, 2, 3]}


def test_a_final_run_is_the_run_that_a_plain_suite_makes_at_that_rate(searched, tmp_path):
    (_, suite, _, data), out = searched
    budget = {"lr": 5e-3, "min_lr": 5e-5}
    (name,) = dccbench.run(
        suite, data=data, out=tmp_path, models="dccnet_nano", seeds=1, budget=budget
    ).runs.run
    shutil.copytree(out / "runs" / name, tmp_path / "searched" / "runs" / name)
    assert outcome(tmp_path) == outcome(tmp_path / "searched")
