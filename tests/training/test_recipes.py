"""Weight averaging, and runs that use it with erasing and repeats."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from timm.utils import ModelEmaV3
from torch import nn

from dccbench.errors import InputError
from dccbench.records.curve import read_curve
from dccbench.records.folder import WEIGHTS, read_run
from dccbench.records.formats import Planned, Result
from dccbench.runtime.ranks import Ranks
from dccbench.spec.budget import Budget
from dccbench.training.step import Stepper
from tests.records.test_stored_v1 import SAMPLES, assert_kept
from tests.support import FIXTURES, refused, results, run_folders, succeed

RECIPE = ("ema_decay=0.7", "random_erasing=0.25", "repeated_augmentation=3")
WITH_RECIPE = tuple(part for setting in RECIPE for part in ("--set", setting))
SMALL = ("run", SAMPLES / "suite.toml", "--seeds")
STORED = FIXTURES / "recipe-v3" / "outputs"


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 3))


def take_steps(model, after_each):
    budget = Budget(image_size=1, batch_size=8, steps=6, lr=0.1, ema_decay=0.8)
    stepper = Stepper(model, budget, "fp32", Ranks(torch.device("cpu")), micro_batch=4, compiled=False)
    for _ in range(6):
        stepper(torch.randn(8, 5), torch.randn(8, 3).softmax(1), lr=0.1)
        after_each()
    return stepper.average


def test_the_average_is_timms_and_leaves_the_model_as_it_was():
    model = small_net()
    theirs = ModelEmaV3(model, decay=0.8)
    average = take_steps(model, lambda: theirs.update(model))
    plain = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    addresses = [parameter.data_ptr() for parameter in model.parameters()]

    with average.in_the_model():
        torch.testing.assert_close(model.state_dict(), theirs.module.state_dict(), rtol=0, atol=0)
        assert not torch.allclose(model[1].running_mean, plain["1.running_mean"])
    torch.testing.assert_close(model.state_dict(), plain, rtol=0, atol=0)
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]


def test_a_tied_weight_is_averaged_once_and_a_mask_not_at_all():
    model, seen = small_net(), []
    model[2].weight = model[0].weight
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    expected = model[0].weight.detach().clone()
    average = take_steps(model, lambda: seen.append(model[0].weight.detach().clone()))
    for weight in seen:
        expected = 0.8 * expected + 0.2 * weight

    with average.in_the_model():
        torch.testing.assert_close(model[2].weight, expected)
        assert model.mask.tolist() == [0, -torch.inf]


def test_the_average_is_scored_and_saved_and_does_not_steer_training(tmp_path):
    succeed(*SMALL, 0, "--out", tmp_path / "plain")
    succeed(*SMALL, 0, "--out", tmp_path / "averaged", "--set", "ema_decay=0.8")
    (plain,), (averaged,) = run_folders(tmp_path / "plain"), run_folders(tmp_path / "averaged")

    assert [point.loss for point in read_curve(averaged)] == [point.loss for point in read_curve(plain)]
    assert read_curve(averaged)[-1].held_out_loss != read_curve(plain)[-1].held_out_loss
    assert not torch.equal(*(load_file(run / WEIGHTS)["head.weight"] for run in (plain, averaged)))
    (result,) = results(tmp_path / "averaged")
    scored = json.loads(succeed("eval", averaged, "--data", "digits", "--json").out)
    assert (scored["top1"], scored["top5"]) == (result["top1"], result["top5"])


@pytest.mark.parametrize("flags", [("--set", "ema_decay=0.95"), ("--search", "ema_decay=0.5,0.95")])
def test_an_average_that_would_not_leave_its_start_is_refused_before_training(tmp_path, flags):
    assert "ema_decay = 0.95, the first weights would make up" in refused(
        *SMALL, 0, "--out", tmp_path, *flags
    )
    assert not run_folders(tmp_path)


@pytest.mark.parametrize("steps", [2, 15, 390, 375_000])
def test_the_decay_that_the_refusal_offers_is_accepted_and_near_the_limit(steps):
    budget = Budget(image_size=1, batch_size=1, steps=steps, lr=0.1, ema_decay=0.9999999)
    with pytest.raises(InputError) as refusal:
        budget.check_fits(1, "suite")
    offered = float(re.search(r"--set ema_decay=([\d.]+) ", str(refusal.value))[1])

    budget.changed({"ema_decay": offered}, "suite").check_fits(1, "suite")
    assert offered**steps > 0.005


def test_a_stored_version_3_run_keeps_its_name_and_every_field():
    run = read_run(run_folders(STORED)[0])
    assert (run.spec.name, run.spec.budget.repeated_augmentation) == (run.folder.name, 3)
    for kind in (Planned, Result):
        stored = json.loads((run.folder / kind.FILE_NAME).read_text())
        assert stored["format_version"] == 3
        assert_kept(stored, kind.read(run.folder).model_dump(mode="json"))


def test_a_stored_checkpoint_resumes_with_its_average_and_its_draws(tmp_path):
    old, fresh = shutil.copytree(STORED, tmp_path / "old"), tmp_path / "fresh"
    assert "resuming from step 22" in succeed(*SMALL, 1, *WITH_RECIPE, "--out", old).err
    succeed(*SMALL, 1, *WITH_RECIPE, "--out", fresh)

    assert results(old)[-1]["batch_fingerprint"] == results(fresh)[-1]["batch_fingerprint"]
    resumed, unbroken = (load_file(run_folders(out)[-1] / WEIGHTS) for out in (old, fresh))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-3)
