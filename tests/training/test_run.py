"""`run` from the outside."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dccbench.cost.count import add_up
from dccbench.data.dataset import open_dataset
from dccbench.models import create_model
from dccbench.records.costs import find_cost, read_costs
from dccbench.spec.model import load_model
from dccbench.spec.presets import bundled
from dccbench.study.checks.trial import Tried
from dccbench.training.step import Stepper
from tests.support import (
    BRAKED,
    TINY,
    cli,
    outcome,
    read_csv,
    refused,
    results,
    run_folders,
    statuses,
    succeed,
)

FULL_SIZE_MODELS = [name for name in bundled("model") if "_nano" not in name]


def run(out, *flags):
    return succeed("run", TINY, "--out", out, *flags)


@pytest.fixture
def steps_seen(monkeypatch):
    """Records the inputs, targets, rate and loss of each step."""
    seen, real = [], Stepper.__call__

    def spy(self, inputs, targets, lr):
        result = real(self, inputs, targets, lr)
        seen.append(
            {
                "inputs": inputs,
                "targets": targets,
                "lr": self.optimiser.inner.param_groups[1]["lr"],
                "loss": float(result.loss),
            }
        )
        return result

    monkeypatch.setattr(Stepper, "__call__", spy)
    return seen


def test_every_model_is_given_the_same_tensors_and_its_record_shows_it(tmp_path, steps_seen):
    run(tmp_path, "--models", f"dccnet_nano,deit_nano,{BRAKED}", "--seeds", "0,1", "--set", "steps=3")

    inputs = torch.stack([step["inputs"] for step in steps_seen]).unflatten(0, (2, 3, 3))  # seed, model, step
    assert (inputs == inputs[:, :1]).all()
    assert not torch.equal(inputs[0], inputs[1])
    for key in ("batch_fingerprint", "pixel_checksum"):
        assert len({(result["seed"], result[key]) for result in results(tmp_path)}) == 2
        assert len({result[key] for result in results(tmp_path)}) == 2


@pytest.mark.slow
def test_the_number_of_workers_changes_no_bit(tmp_path):
    for workers in (0, 1, 3):
        run(
            tmp_path / str(workers), "--workers", workers, "--set", "crop=random_resized", "--set", "steps=13"
        )
    assert outcome(tmp_path / "0") == outcome(tmp_path / "1") == outcome(tmp_path / "3")


def test_the_whole_list_of_learning_rates(tmp_path, steps_seen):
    settings = ("steps=8", "warmup_steps=4", "lr=0.010", "warmup_lr=0.002", "min_lr=0.002")
    run(tmp_path, *(part for setting in settings for part in ("--set", setting)))
    expected = [0.002, 0.004, 0.006, 0.008, 0.010, 0.008828, 0.006, 0.003172]
    assert [step["lr"] for step in steps_seen] == pytest.approx(expected, abs=1e-6)


def test_the_record_holds_the_last_steps_score_of_the_saved_weights(tmp_path, steps_seen):
    run(tmp_path)
    (folder,), (result,) = run_folders(tmp_path), results(tmp_path)

    held_out = open_dataset("digits").held_out
    pixels = np.stack([np.asarray(held_out.image(index)) for index in range(len(held_out))]) / 255
    inputs = (
        torch.tensor((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).permute(0, 3, 1, 2).float()
    )
    model = create_model("dccnet_nano", num_classes=10, img_size=8).eval()
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    hits = model(inputs).argsort(descending=True).numpy() == held_out.labels[:, None]
    assert result["evaluated"] == 360
    assert [result["top1"], result["top5"]] == pytest.approx([100 * hits[:, :k].sum() / 360 for k in (1, 5)])

    epochs = read_csv(folder / "metrics.csv")
    assert [int(epoch["step"]) for epoch in epochs] == [11, 22, 24]
    assert float(epochs[1]["train_loss"]) == pytest.approx(
        np.mean([step["loss"] for step in steps_seen[11:22]])
    )
    (launch,) = result["launches"]
    assert torch.__version__.startswith(launch["libraries"]["torch"])
    assert (launch["backends"], launch["data"], result["format_version"]) == (["axes"], "digits", 4)
    assert (result["batch_norm"], result["skipped_steps"]) == (False, 0)
    assert launch["command"][:2] == ["dccbench", "run"]
    assert result["spec"]["budget"]["mixup"] == 0.8
    assert result["spec"]["data"]["fingerprint"] == open_dataset("digits").spec.fingerprint
    assert result["wall_time_s"] > 0


@pytest.mark.slow
def test_the_last_epoch_is_reported_even_when_an_earlier_one_was_better(tmp_path):
    run(tmp_path, "--set", "steps=66", "--set", "warmup_steps=66", "--set", "lr=0.3", "--set", "clip_norm=0")
    scores = [float(epoch["top1"]) for epoch in read_csv(run_folders(tmp_path)[0] / "metrics.csv")]
    assert results(tmp_path)[0]["top1"] == scores[-1] < max(scores)


def test_final_weights_that_were_damaged_are_refused_wherever_they_are_loaded(tmp_path):
    run(tmp_path, "--set", "steps=1")
    (folder,) = run_folders(tmp_path)
    weights = folder / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-512] + bytes(512))

    assert "damaged" in refused("eval", folder, "--data", "digits")
    assert "damaged" in refused("run", TINY, "--init", folder, "--out", tmp_path / "next")
    with pytest.raises(ValueError, match="damaged"):
        create_model("dccnet_nano", img_size=8, checkpoint=weights)


def test_launching_again_skips_finished_runs_whatever_the_paths_and_workers(tmp_path, steps_seen):
    run(tmp_path / "before", "--set", "steps=2")
    moved = (tmp_path / "before").rename(tmp_path / "after")
    steps_seen.clear()

    assert "already finished" in run(moved, "--set", "steps=2", "--workers", "2", "--seeds", "0,1").err
    assert len(steps_seen) == 2


def test_a_nan_fails_its_run_and_the_others_go_on(tmp_path):
    (tmp_path / "nan.py").write_text(
        "import torch\n"
        "class Nan(torch.nn.Module):\n"
        "    def __init__(self, dim, grid, training): super().__init__(); self.when = training\n"
        "    def forward(self, x): return x * float('nan') if self.training == self.when else x\n"
    )
    for name, training in (("in_loss", "true"), ("in_logits", "false")):
        settings = f"mixer_arguments.training = {training}\narguments = {{ patch_size = 4, depth = 1 }}"
        (tmp_path / f"{name}.toml").write_text(f'mixer = "nan.py:Nan"\nmixer_layout = "nhwc"\n{settings}')
    out = tmp_path / "out"

    done = cli(
        "run", TINY, "--out", out, "--models", f"{tmp_path}/in_loss.toml,{tmp_path}/in_logits.toml,gfnet_nano"
    )

    assert done.code == 1
    assert "Traceback" not in done.err
    assert [result["model"] for result in results(out)] == ["gfnet_nano"]
    reasons = {status["model"]: status["reason"] for status in statuses(out) if status["state"] == "failed"}
    assert "the loss is NaN" in reasons["in_loss"]
    assert "the logits are NaN" in reasons["in_logits"]
    rows = {
        row["model"]: (row["seeds"], row["failed"], row["top1"])
        for row in read_csv(out / "tables" / "summary.csv")
    }
    assert rows["in_loss"] == ("0", "1", "")


@pytest.mark.slow
def test_the_fast_path_gives_the_plain_paths_loss_curve(tmp_path, steps_seen, monkeypatch):
    flags = ("--models", "dccnet_nano,gfnet_nano", "--set", "image_size=16", "--set", "batch_size=8")
    run(tmp_path / "fast", *flags)
    monkeypatch.setenv("DCCBENCH_BACKEND", "fft")
    monkeypatch.setattr("dccbench.data.batches.MAX_STEPS_AT_ONCE", 1)
    run(tmp_path / "plain", *flags, "--no-compile")

    fast, plain = np.split(np.array([step["loss"] for step in steps_seen]), 2)
    assert fast == pytest.approx(plain, rel=1e-4)
    assert (fast != plain).any()


def test_batch_norm_on_one_image_at_a_time_is_refused_before_training(tmp_path):
    flags = ("--models", "resnet10t", "--set", "image_size=32", "--micro-batch", "1")
    assert "--micro-batch 3 or more" in refused("run", TINY, "--out", tmp_path, *flags)
    assert not run_folders(tmp_path)


@pytest.mark.slow
def test_fine_tuning_starts_from_a_run_or_a_file_with_a_new_head_and_size(tmp_path, digit_folders):
    run(tmp_path / "first")
    (source,) = run_folders(tmp_path / "first")
    frozen = ("--set", "lr=1e-12", "--set", "steps=1", "--set", "image_size=12", "--data", digit_folders)
    for init in (tmp_path / "first", source, source / "weights.safetensors"):
        run(tmp_path / "second", "--init", init, *frozen)

    before = load_file(source / "weights.safetensors")
    assert len(run_folders(tmp_path / "second")) == 2  # the first two name the same run
    for folder in run_folders(tmp_path / "second"):
        after = load_file(folder / "weights.safetensors")
        torch.testing.assert_close(after["blocks.2.mixer.w1"], before["blocks.2.mixer.w1"])
        assert after["pos_embed"].shape[1] == 9
    assert "another network" in refused(
        "run", TINY, "--init", source, "--models", "gfnet_nano", "--out", tmp_path / "third"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_SIZE_MODELS)
def test_each_full_size_model_learns_a_small_real_sample(tmp_path, name, steps_seen, monkeypatch):
    # Counting takes longer than these steps, and the stored counts have a test of their own.
    if stored := find_cost(read_costs([]), load_model(name, 32), 32, 100):
        monkeypatch.setattr("dccbench.study.plan._try_model", lambda *arguments: Tried(add_up(stored.parts)))
    # So do the probes.
    monkeypatch.setattr("dccbench.study.plan.with_behaviour", list)
    monkeypatch.setattr("dccbench.training.setup.keep_behaviour", lambda task, resumes: None)
    digits = open_dataset("digits").train
    for split in ("train", "val"):
        for index in range(0, len(digits), 360):
            (folder := tmp_path / "data" / split / str(digits.labels[index])).mkdir(parents=True)
            digits.image(index).rotate(90 * (split == "val")).save(folder / "digit.png")
    settings = (
        "batch_size=4 steps=6 lr=1e-4 crop=none flip=0 randaugment_ops=0 mixup=0 cutmix=0 precision=fp32"
    )
    flags = [part for setting in settings.split() for part in ("--set", setting)]

    succeed(
        "run",
        "cifar100",
        "--data",
        tmp_path / "data",
        "--models",
        name,
        "--seeds",
        "0",
        "--out",
        tmp_path / "out",
        *flags,
        *("--eval-every", 6, "--micro-batch", 4),
    )

    assert steps_seen[-1]["loss"] < steps_seen[0]["loss"] - 0.01
