"""Each mistake ends with status 2 and a line or two, before anything is written."""

import pytest
import torch

from tests.support import TINY, refused


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run dmo", ["unknown suite 'dmo'", "Did you mean 'demo'"]),
        ("run gone.toml", ["gone.toml", "No such file"]),
        ("run demo --models dccnet_nano,dcnet_ti", ["--models", "'dcnet_ti'", "Did you mean 'dccnet_ti'"]),
        ("run demo --models ,", ["--models is empty"]),
        ("run demo --seeds 0,x", ["--seeds", "whole numbers"]),
        ("run demo --seeds -1", ["--seeds", "whole numbers"]),
        ("run demo --set epoch=3", ["--set", "Did you mean 'epochs'"]),
        ("run demo --set epochs", ["KEY=VALUE"]),
        ("run demo --set epochs=many", ["epochs should be a valid number", "'many'"]),
        ("run demo --set epochs=0", ["epochs should be greater than 0"]),
        ("run demo --set lr=nan", ["lr should be a finite number"]),
        ("run demo --set lr=0,001", ["a point for decimals"]),
        ("run demo --set lr=1e-9", ["min_lr", "Lower"]),
        ("run demo --set epochs=2 --set steps=2", ["exactly one"]),
        ("run demo --set seeds=1", ["--seeds"]),
        ("run demo --set warmup_steps=5000", ["demo.toml", "warmup_steps", "Lower it"]),
        ("run demo --set batch_size=5000", ["demo.toml", "batch_size is 5000", "--set batch_size=1437"]),
        ("run demo --set image_size=18", ["dccnet_nano", "multiple of 4"]),
        ("run demo --set image_size=1000000", ["image_size", "4096"]),
        ("run demo --eval-every 0", ["eval_every", "greater than 0"]),
        ("run demo --eval-every 1.5", ["eval_every", "whole number"]),
        ("run demo --threads 0", ["threads", "1"]),
        ("run demo --init pretrained", ["no pretrained weights", "dccnet_nano"]),
        pytest.param(f"run demo --set mean={'[' * 5000}", ["--set mean", "nested"], id="nested"),
        ("run demo --data gone", ["gone", "--data"]),
        ("run demo --data .", ["--data"]),
        ("run cifar100", ["cifar100.toml", "--data"]),
        ("run cifar100-finetune --data digits", ["no imagenet run of dccnet_ti", "--init"]),
        ("submit demo --cluster one_gpu", ["Did you mean 'one-gpu'"]),
        ("submit demo --cluster cpu --device cuda", ["gpus_per_node is 0"]),
        ("submit demo --cluster cpu --out 50%j", ["--out"]),
        ("profile dccnet", ["Did you mean 'dccnet_ti'"]),
        ("profile resnet18.nope", ["resnet18.nope", "tag"]),
        ("tables gone", ["gone: no such folder"]),
        ("status gone", ["gone: no such folder"]),
        ("cancel gone", ["gone: no such folder"]),
    ],
)
def test_flags(arguments, words):
    message = refused(*arguments.split())
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("batch_size", "batchsize", ["'budget.batchsize'", "Did you mean 'budget.batch_size'"]),
        ("cpu_threads = 1", "epochs = 1", ["'epochs'", "Did you mean 'budget.epochs'"]),
        ("steps = 24", 'steps = "24"', ["budget.steps should be a valid integer", "'24'"]),
        ("steps = 24", "steps = true", ["budget.steps should be a valid integer"]),
        ("steps = 24", "steps = 24 steps", ["not valid TOML", "line 9"]),
        ("lr = 2e-3", "", ["'budget.lr' is missing"]),
        ('"pad"', '"padded"', ["budget.crop", "'pad'"]),
        ('["dccnet_nano"]', '"dccnet_nano"', ["models should be a list"]),
        ('["dccnet_nano"]', "[]", ["models is empty"]),
        ("dccnet_nano", "dccnet_nan", ["models", "Did you mean 'dccnet_nano'"]),
        ("cpu_threads = 1", "format_version = 2", ["Upgrade dccbench"]),
        ("cpu_threads = 1", 'init = "pretrained"\ninit_suite = "imagenet"', ["only one of"]),
        ("cpu_threads = 1", "deep = " + "[" * 5000 + "]" * 5000, ["nested more than 32"]),
        ("cpu_threads = 1", "description" + ".a" * 2000 + " = 1", ["nested more than 32"]),
        ("cpu_threads = 1", "cpu_threads = " + "9" * 5000, ["thousands of digits"]),
        ("cpu_threads = 1", "#" * 2**20, ["1 MiB"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_suite_files(tmp_path, old, new, words):
    (tmp_path / "mine.toml").write_text(TINY.read_text().replace(old, new))
    message = refused("run", "mine.toml")
    assert [word for word in ["mine.toml", *words] if word not in message] == [], message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('architecture = "dcnet"', ["Did you mean 'dccnet'"]),
        ('architecture = "dccnet"\n[arguments]\nreducton = 4', ["Did you mean 'reduction'"]),
        ('architecture = "dccnet"\n[arguments]\ngate = "beta"', ["gate must be one of"]),
        ('architecture = "dccnet"\n[arguments]\ndepth = "4"', ["depth is the text '4'"]),
        ('architecture = "dccnet"\n[arguments]\nreduction = "4"', ["reduction is the text '4'"]),
        ('architecture = "dccnet"\n[arguments]\nmlp_ratio = "4"', ["mlp_ratio is the text '4'"]),
        ('label = "Mine"', ["'architecture'"]),
    ],
)
def test_model_files(tmp_path, text, words):
    (tmp_path / "mine.toml").write_text(text)
    message = refused("run", "demo", "--models", "mine.toml")
    assert [word for word in ["mine.toml", *words] if word not in message] == [], message


def test_cuda_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--device cpu" in refused("run", "demo", "--device", "cuda")


def test_submitting_without_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "sbatch is not on PATH" in refused("submit", "demo", "--cluster", "cpu")


def test_an_output_folder_that_is_a_file(tmp_path):
    (tmp_path / "taken").write_text("mine")
    assert "taken" in refused("run", TINY, "--out", "taken")
    assert (tmp_path / "taken").read_text() == "mine"
