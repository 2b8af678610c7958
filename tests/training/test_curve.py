"""What a run logs through the epoch, and when it evaluates."""

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dccbench
from dccbench.data.dataset import open_dataset
from dccbench.records.curve import read_curve
from dccbench.records.folder import read_metrics
from dccbench.training.step import Stepper
from tests.support import BRAKED, TINY, outcome, results, run_folders, succeed

SMALL = ("run", TINY, "--models", BRAKED, "--set", "randaugment_ops=0")


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A run of 205 steps, with each step's loss and norm, and the curve's length as seen from step 150."""
    out, steps, under_way, real = tmp_path_factory.mktemp("watched"), [], [], Stepper.__call__

    def spy(*step):
        if len(steps) == 150:
            under_way.extend(read_curve(run_folders(out)[0]))
        steps.append(real(*step))
        return steps[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "__call__", spy)
        succeed(*SMALL, "--set", "steps=205", "--set", "batch_size=16", "--out", out)
    return run_folders(out)[0], np.array(steps), under_way


def test_each_point_holds_the_means_since_the_last(watched):
    folder, steps, under_way = watched
    points = read_curve(folder)

    assert [point.step for point in points] == sorted({*range(2, 205, 2), 89, 178, 205})
    for start, point in zip([0, *(point.step for point in points)], points, strict=False):
        assert [point.loss, point.grad_norm] == pytest.approx(
            steps[start : point.step].mean(axis=0), rel=1e-5
        )
        assert point.epoch == point.step / 89
    assert [point.step for point in points if point.held_out_loss] == [89, 178, 205]
    assert all(point.images_per_second > 0 for point in points)
    assert under_way == [point for point in points if point.step <= 150]


def test_a_torn_line_costs_only_itself_and_the_next(watched, tmp_path):
    first, second, *rest = (watched[0] / "curve.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "curve.jsonl").write_bytes(b"".join([first, second[:30], *rest, first[:30]]))
    whole = read_curve(watched[0])
    assert read_curve(tmp_path) == [whole[0], *whole[3:]]


def test_the_held_out_loss_is_the_plain_cross_entropy(watched):
    folder, held_out = watched[0], open_dataset("digits").held_out
    pixels = np.stack([np.asarray(held_out.image(index)) for index in range(len(held_out))]) / 255
    inputs = torch.tensor((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).permute(0, 3, 1, 2)
    logits = dccbench.load_model(folder, model=BRAKED)(inputs.float())
    expected = -logits.log_softmax(1)[range(360), held_out.labels.tolist()].mean()
    assert read_curve(folder)[-1].held_out_loss == pytest.approx(expected.item(), rel=1e-4)


def test_tensorboard_reads_the_same_curve(watched):
    folder = watched[0]
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    for name in ("loss", "lr", "grad_norm", "images_per_second", "held_out_loss", "top1"):
        logged = {
            point.step: value for point in read_curve(folder) if (value := getattr(point, name)) is not None
        }
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(logged, rel=1e-6)


def test_how_often_a_run_evaluates_changes_neither_its_name_nor_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("dccbench.training.tensorboard.find_spec", lambda name: None)
    expected = {"1": [11, 22, 24], "0.4": [5, 10, 11, 16, 21, 22, 24], "2": [22, 24]}
    for every, steps in expected.items():
        succeed(*SMALL, "--eval-every", every, "--out", tmp_path / every)
        (folder,) = run_folders(tmp_path / every)
        assert [point.step for point in read_curve(folder) if point.top1 is not None] == steps
        assert not (folder / "tensorboard").exists()

    assert (
        len(
            {
                (name, each[0], each[-1])
                for every in expected
                for name, each in outcome(tmp_path / every).items()
            }
        )
        == 1
    )
    each_epoch, oftener, every_other = (read_metrics(run_folders(tmp_path / every)[0]) for every in expected)
    assert (oftener, every_other) == (each_epoch, each_epoch[1:])


def test_steps_that_the_loss_scaler_skipped_are_counted(tmp_path, monkeypatch):
    real, scalers = torch.amp.GradScaler, []

    def too_high_at_first(*arguments, **options):
        scalers.append(real(*arguments, init_scale=2.0**24, **options))
        return scalers[-1]

    monkeypatch.setattr(torch.amp, "GradScaler", too_high_at_first)
    succeed(*SMALL, "--set", "precision=fp16", "--set", "batch_size=8", "--out", tmp_path)

    (scaler,) = (each for each in scalers if each.is_enabled())
    halvings = 24 - np.log2(scaler.get_scale())
    without_a_norm = sum(point.grad_norm is None for point in read_curve(run_folders(tmp_path)[0]))
    assert 0 < results(tmp_path)[0]["skipped_steps"] == halvings == without_a_norm < 24
