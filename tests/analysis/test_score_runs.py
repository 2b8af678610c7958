import json
import shutil

import numpy as np
import pytest
import timm
import torch

from dccbench.analysis.load import load_model
from dccbench.data.dataset import open_held_out
from dccbench.records.behaviour import Behaviour
from dccbench.records.correct import Correct
from dccbench.records.folder import file_sha256
from dccbench.records.formats import Result
from dccbench.records.scores import read_outside_scores, read_scores
from tests.data import layouts
from tests.support import FIXTURES, ROOT, TINY, cli, refused, run_folders, succeed


def scored(*arguments):
    return json.loads(succeed("eval", *arguments, "--json").out)


def some_classes(trained, root, classes):
    for name in classes:
        shutil.copytree(trained["data"] / "val" / name, root / "val" / name)
    return root


@pytest.fixture
def out(trained, tmp_path):
    shutil.copytree(trained["out"] / "runs", tmp_path / "out" / "runs")
    return tmp_path / "out"


@pytest.mark.slow
def test_a_run_scores_as_it_did_in_training_and_by_class_name(trained, tmp_path):
    run, result = trained["dccnet"], Result.read(trained["dccnet"])
    again = scored(run, "--data", trained["data"])
    assert [again[key] for key in ("top1", "top5", "evaluated")] == [result.top1, result.top5, 45]
    as_checkpoint = scored(
        "dccnet_nano", "--checkpoint", run / "weights.safetensors", "--data", trained["data"]
    )
    assert as_checkpoint["preprocessing"] == again["preprocessing"]

    model, labels = load_model(run), torch.tensor([1, 3, 5, 7, 9])
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    odd = some_classes(trained, tmp_path, "13579")
    split = open_held_out(str(odd)).held_out
    logits = model(torch.stack([transform(split.image(index)) for index in range(len(split))]))
    right = logits[:, labels].argmax(1).numpy() == split.labels
    assert scored(run, "--data", odd)["top1"] == pytest.approx(100 * right.mean())


@pytest.mark.slow
def test_an_output_folders_scores_are_kept_for_each_test_set(trained, out, tmp_path):
    rows = scored(out, "--data", trained["data"])
    assert "Scored" in succeed("eval", out, "--data", some_classes(trained, tmp_path / "odd", "13579")).out

    for row, folder in zip(rows, run_folders(out), strict=True):
        own, odd = read_scores(folder)
        assert (row["run"], row["top1"], row["skipped"]) == (folder.name, Result.read(folder).top1, False)
        assert (own.data, own.top1, own.correct) == ("data", row["top1"], Correct.read(folder))
        assert (odd.data, odd.class_order) == ("odd", "names")
        assert odd.correct.flags().sum() == round(odd.top1 * odd.evaluated / 100)


@pytest.mark.slow
def test_only_what_has_changed_is_scored_again(trained, out, tmp_path):
    def skipped(*arguments):
        return [row["skipped"] for row in scored(out, "--data", *arguments)]

    skipped(trained["data"])
    weights = run_folders(out)[0] / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    Result.read(weights.parent).model_copy(update={"weights_sha256": file_sha256(weights)}).write(
        weights.parent
    )
    Behaviour.remove(weights.parent)
    moved = shutil.copytree(trained["data"] / "val", tmp_path / "moved" / "val").parent
    assert skipped(moved) == [False, True, True]
    assert skipped(moved, "--class-order", "text") == [False] * 3
    assert "keeps its score in the class order 'text'" in succeed("eval", out, "--data", moved).err
    succeed("tables", out)
    assert "class order text" in (out / "tables" / "test_sets.md").read_text()
    first, second, *_ = sorted(moved.glob("val/0/*"))
    shutil.copy(first, second)
    assert skipped(moved) == [False] * 3


@pytest.mark.slow
def test_a_run_that_cannot_be_scored_costs_the_others_nothing(trained, out):
    without_weights, unfinished, whole = run_folders(out)
    (without_weights / "weights.safetensors").unlink()
    (unfinished / "result.json").unlink()

    done = cli("eval", out, "--data", trained["data"], "--json")

    assert (done.code, [row["run"] for row in json.loads(done.out)]) == (2, [whole.name])
    assert "weights.safetensors does not exist" in done.err
    assert "1 of 2 runs could not be scored" in done.err


@pytest.mark.slow
def test_runs_with_a_mixer_of_ones_own_need_its_model_file(trained, tmp_path):
    model, data = ROOT / "docs" / "example" / "pool_nano.toml", ("--data", trained["data"])
    succeed("run", TINY, *data, "--out", tmp_path, "--models", model, "--set=steps=5", "--set=batch_size=4")
    assert "--model" in cli("eval", tmp_path, *data).err
    (row,) = scored(tmp_path, *data, "--model", "gfnet_nano", "--model", model)
    assert row["top5"] == Result.read(run_folders(tmp_path)[0]).top5


@pytest.mark.slow
def test_a_score_at_another_size_is_kept_beside_the_runs_own(trained, out):
    data, first = ("--data", trained["data"]), run_folders(out)[0]
    assert scored(first, *data, "--size", 16)["preprocessing"]["input_size"] == [16, 16]
    assert [row["skipped"] for row in scored(out, *data, "--size", 16)] == [True, False, False]
    assert scored(first, *data, "--size", 12)["top1"] == Result.read(first).top1
    assert [row["skipped"] for row in scored(out, *data)] == [True, False, False]
    assert [[scores.image_size for scores in read_scores(run)] for run in run_folders(out)] == [
        [None, 16]
    ] * 3
    assert "keeps its scores in its own folder" in refused("eval", first, *data, "--out", out)


@pytest.mark.slow
def test_runs_with_other_classes_are_passed_over(trained, out, tmp_path):
    def rename(run, names):
        result = Result.read(run)
        spec = result.spec.model_copy(
            update={"data": result.spec.data.model_copy(update={"classes": tuple(names)})}
        )
        result.model_copy(update={"spec": spec}).write(run)

    lettered, other, _ = run_folders(out)
    rename(lettered, "abcdefghij")
    rename(other, "klmnopqrst")
    for digit, letter in zip("0123456789", "abcdefghij", strict=True):
        shutil.copytree(trained["data"] / "val" / digit, tmp_path / "letters" / "val" / letter)
    done = succeed("eval", out, "--data", tmp_path / "letters", "--json")
    assert [row["run"] for row in json.loads(done.out)] == [lettered.name]
    assert "Passing over 2 of 3 runs" in done.err
    (tmp_path / "letters" / "val" / "a").rename(tmp_path / "letters" / "val" / "z")
    shutil.rmtree(tmp_path / "letters" / "val" / "b")
    assert "3 of 3 runs could not be scored" in cli("eval", out, "--data", tmp_path / "letters").err


@pytest.mark.slow
def test_a_test_set_with_another_16_bit_scale_is_refused(out, tmp_path):
    run = run_folders(out)[0]
    result = Result.read(run)

    def record(**facts):
        spec = result.spec.model_copy(update={"data": result.spec.data.model_copy(update=facts)})
        result.model_copy(update={"spec": spec}).write(run)

    def brightest(value):
        rows = [(name, layouts.encode(np.full((12, 12), value, np.uint16), "PNG")) for name in "01"]
        return layouts.folders(tmp_path / str(value), layouts.Pictures([], rows))

    record(name="4000", train_fingerprint=None)
    assert "read it too dark" in refused("eval", run, "--data", brightest(4000))
    record(bits=12)
    assert scored(run, "--data", brightest(4000))["evaluated"] == 2
    for value in (250, 5000):
        assert "so their scale is unknown" in refused("eval", run, "--data", brightest(value))


@pytest.mark.slow
def test_a_version_1_score_is_reused_only_if_it_was_right(trained, out, tmp_path):
    for data, reused in ((trained["data"], True), (some_classes(trained, tmp_path / "odd", "13579"), False)):
        scored(out, "--data", data)
        for run in run_folders(out):
            for scores in read_scores(run):
                scores.model_copy(update={"format_version": 1, "masked": False}).write(run)
        assert [row["skipped"] for row in scored(out, "--data", data)] == [reused] * 3


def test_a_folder_with_no_finished_run_is_refused(tmp_path):
    (tmp_path / "runs").mkdir()
    assert "no finished run" in refused("eval", tmp_path, "--data", "digits")


def test_version_1_still_opens():
    (scores,) = read_scores(FIXTURES / "scores-v1")
    assert (scores.data, scores.evaluated, scores.class_order) == ("digits", 360, "names")
    assert 100 * scores.correct.flags().mean() == pytest.approx(scores.top1)


def test_version_2_still_opens():
    (scores,) = read_outside_scores(FIXTURES / "scores-v2")
    assert (scores.weights.model.name, scores.weights.origin, scores.image_size) == ("gfnet_nano", "file", 8)
    assert [part.name for part in scores.parts] == ["blur", "noise"]
    assert scores.top1 == pytest.approx(sum(part.top1 for part in scores.parts) / 2)


GAIN = """
import torch

class Gain(torch.nn.Module):
    def __init__(self, dim, grid):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(*grid, 1))

    def forward(self, x):
        return x.roll((1, 1), (1, 2)) * self.gain
"""
RESIZE = """
    def resize_weight(self, name, stored):
        return stored.mean().expand_as(self.gain)
"""


@pytest.mark.slow
def test_a_mixer_of_ones_own_is_scored_at_another_size_once_it_says_how(trained, tmp_path):
    code, model = tmp_path / "gain.py", tmp_path / "gain.toml"
    code.write_text(GAIN)
    model.write_text('mixer = "gain.py:Gain"\n[arguments]\nembed_dim = 8\ndepth = 1\npatch_size = 2\n')
    data, out = ("--data", trained["data"]), tmp_path / "out"
    succeed("run", TINY, *data, "--out", out, "--models", model, "--set=steps=5", "--set=batch_size=4")
    command = (run_folders(out)[0], *data, "--model", model, "--size", 20)
    assert "resize_weight" in refused("eval", *command)
    code.write_text(GAIN + RESIZE)
    assert scored(*command)["preprocessing"]["input_size"] == [20, 20]
    assert [scores.image_size for scores in read_scores(command[0])] == [20]
