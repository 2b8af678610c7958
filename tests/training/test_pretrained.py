"""`--init pretrained`."""

import hashlib
import json

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import dccbench
from dccbench.errors import InputError
from dccbench.models.weights.published import PublishedWeights, fetch_published
from dccbench.records.folder import read_runs
from dccbench.spec.model import load_model
from dccbench.spec.suite import load_suite
from dccbench.training.step import Stepper
from tests.support import TINY, refused, results, run_folders, succeed

FROZEN = ("--set", "lr=1e-12", "--set", "steps=1", "--set", "batch_size=2")
# RandAugment fills what it uncovers with the mean colour.
PLAIN = ("--set", "randaugment_ops=0")
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
EXPECTED = {"gfnet_nano": ((0.5, 0.5, 0.5), (2.0, 2.0, 2.0))}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for timm's published files, and lists each fetch."""
    fetched = []

    def fetch(spec):
        path = tmp_path / f"{spec.name}.safetensors"
        if not path.exists():
            save_file(timm.create_model(spec.name, img_size=8).state_dict(), path)
        fetched.append(spec.name)
        return PublishedWeights(f"{spec.name}.in1k", path, *EXPECTED.get(spec.name, IMAGENET))

    monkeypatch.setattr("dccbench.study.init.fetch_published", fetch)
    return fetched


def test_each_model_starts_from_its_own_weights_and_the_models_stay_comparable(tmp_path, hub):
    out, flags = tmp_path / "out", ("--init", "pretrained", "--models", "dccnet_nano,gfnet_nano", *FROZEN)
    succeed("run", TINY, *flags, "--seeds", "0,1", "--out", out)

    assert hub == ["dccnet_nano", "gfnet_nano"]
    for folder, result in zip(run_folders(out), results(out), strict=True):
        published = tmp_path / f"{result['model']}.safetensors"
        sha256 = hashlib.sha256(published.read_bytes()).hexdigest()
        assert result["spec"]["init"] == {
            "source": "timm",
            "name": f"{result['model']}.in1k",
            "sha256": sha256,
        }
        torch.testing.assert_close(
            load_file(folder / "weights.safetensors")["pos_embed"], load_file(published)["pos_embed"]
        )
    (budget_id,) = {run.spec.budget_id for run in read_runs(out)}
    assert budget_id != read_runs(out)[0].spec.model_copy(update={"init": None}).budget_id

    (tmp_path / "gfnet_nano.safetensors").unlink()
    again = succeed("run", TINY, *flags, "--out", out)
    assert again.err.count("already finished") == 1


def first_inputs(monkeypatch, *flags):
    seen, real = [], Stepper.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "__call__", lambda self, x, *rest: seen.append(x) or real(self, x, *rest))
        succeed("run", TINY, *FROZEN, *PLAIN, *flags)
    return seen


def as_pixels(inputs, mean, std):
    return inputs * torch.tensor(std)[:, None, None] + torch.tensor(mean)[:, None, None]


def test_each_model_gets_the_mean_and_deviation_that_its_weights_expect(tmp_path, hub, monkeypatch):
    flags = ("--init", "pretrained", "--models", "dccnet_nano,gfnet_nano", "--out", tmp_path / "out")
    usual, other = first_inputs(monkeypatch, *flags)
    pixels = as_pixels(usual, *IMAGENET)
    torch.testing.assert_close(as_pixels(other, *EXPECTED["gfnet_nano"]), pixels)

    folder = run_folders(tmp_path / "out")[1]
    assert dccbench.load_model(folder).pretrained_cfg["std"] == (2.0, 2.0, 2.0)
    for name, start in (("run", folder), ("file", folder / "weights.safetensors")):
        (again,) = first_inputs(
            monkeypatch, "--init", start, "--models", "gfnet_nano", "--out", tmp_path / name
        )
        torch.testing.assert_close(again, other)


def test_a_mean_that_the_suite_sets_wins_even_if_it_is_the_default(tmp_path, hub, monkeypatch):
    flags = ("--init", "pretrained", "--models", "dccnet_nano,gfnet_nano", "--out", tmp_path / "out")
    usual, other = first_inputs(monkeypatch, *flags, "--set", "mean=[0.485,0.456,0.406]")

    assert torch.equal(usual, other)
    # An older release's runs are these too, and are not taken for the right ones.
    assert "their images had mean [0.485, 0.456, 0.406]" in refused("run", TINY, *FROZEN, *PLAIN, *flags)


def test_a_path_named_pretrained_is_still_a_path(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    assert load_suite("demo", init="pretrained").init == "pretrained"
    (tmp_path / "pretrained").mkdir()

    assert load_suite("demo", init="pretrained").init == str(tmp_path / "pretrained")
    assert "names the path" in caplog.text
    assert load_suite("cifar100-transfer").init == "pretrained"


def test_a_changed_network_has_no_published_weights(tmp_path):
    flags = ("--init", "pretrained", "--models", "deit_nano", "--out", tmp_path)
    assert "another network's weights" in refused("run", TINY, *flags)


@pytest.mark.slow
def test_the_transfer_suite_starts_deit_from_its_real_weights(tmp_path, digit_folders):
    try:
        published = fetch_published(load_model("deit_ti", 224))
    except InputError as error:
        pytest.skip(str(error))
    flags = (
        "--models",
        "deit_ti",
        "--seeds",
        "0",
        "--data",
        digit_folders,
        "--set",
        "image_size=48",
        *FROZEN,
    )
    succeed("run", "cifar100-transfer", *flags, "--out", tmp_path)

    (folder,) = run_folders(tmp_path)
    start = json.loads((folder / "spec.json").read_text())["spec"]["init"]
    assert start["name"] == "deit_tiny_patch16_224.fb_in1k"
    key = "blocks.11.mlp.fc2.weight"
    torch.testing.assert_close(load_file(folder / "weights.safetensors")[key], load_file(published.path)[key])
