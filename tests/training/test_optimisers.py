"""The budget's `optimizer`, and which parameters are decayed or taken for matrices."""

import itertools
import signal

import pytest
import torch
from timm.optim import create_optimizer_v2
from torch import nn

from dccbench.errors import InputError
from dccbench.runtime.ranks import Ranks
from dccbench.training.optimiser import undecayed_names
from dccbench.training.resumable import check_optimiser
from dccbench.training.step import Stepper
from tests.support import TINY, cli, outcome, read_csv, refused, run_folders, succeed
from tests.training.test_step import batch, budget, nano, stepped


def test_a_mixer_exempts_its_own_parameters_from_decay_by_a_mark_or_a_method():
    model = nano()
    model.blocks[0].mixer.w1._no_weight_decay = True
    model.blocks[1].mixer.no_weight_decay = lambda: {"w2"}

    assert undecayed_names(model) - undecayed_names(nano()) == {"blocks.0.mixer.w1", "blocks.1.mixer.w2"}


def test_muon_orthogonalises_matrices_and_leaves_real_pairs_and_tables_to_adamw():
    ours, plain = nano(), nano()
    stepped(ours, "optimizer=muon", "clip_norm=0", "weight_decay=0", "adam_eps=1e-6")

    inputs, targets = batch()
    nn.functional.cross_entropy(plain(inputs), targets).backward()
    for name, parameter in plain.named_parameters():
        is_matrix = name.endswith(".weight") and parameter.ndim > 1
        create_optimizer_v2([parameter], "muon" if is_matrix else "adamw", lr=1e-3, eps=1e-6).step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=3e-5)


def test_adafactor_factors_no_real_pairs():
    stepper = Stepper(
        nano(),
        budget("optimizer=adafactorbv"),
        "fp32",
        Ranks(torch.device("cpu")),
        micro_batch=10,
        compiled=False,
    )
    shapes = {each.shape for group in stepper.optimiser.inner.param_groups for each in group["params"]}

    assert (256, 64) in shapes
    assert not [shape for shape in shapes if len(shape) > 1 and shape[-1] == 2]


@pytest.mark.parametrize("name", ["muon", "lamb", "lookahead_sgd"])
def test_a_stopped_run_ends_with_the_bits_of_an_unbroken_one(name, tmp_path, monkeypatch):
    command = ("run", TINY, "--set", f"optimizer={name}", "--set", "steps=8", "--out")
    succeed(*command, tmp_path / "unbroken")
    real, taken = Stepper.__call__, itertools.count(1)
    with monkeypatch.context() as patch:
        stop = lambda: next(taken) == 3 and signal.raise_signal(signal.SIGTERM)  # noqa: E731
        patch.setattr(Stepper, "__call__", lambda *step: stop() or real(*step))
        assert cli(*command, tmp_path / "stopped").code == 143

    assert "resuming from step 3" in succeed(*command, tmp_path / "stopped").err
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "unbroken")


def test_the_check_refuses_state_that_is_lost(monkeypatch):
    check_optimiser(budget("optimizer=lamb"))
    monkeypatch.setattr("dccbench.training.optimiser._SETTINGS", {"params", "betas", "step"})
    with pytest.raises(InputError, match="a checkpoint does not bring back"):
        check_optimiser(budget("optimizer=lamb"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("moun", "Did you mean 'muon'"), ("kron", "does not bring back"), ("adahessian", "cannot be trained")],
)
def test_one_that_is_unknown_or_cannot_resume_is_refused_before_training(name, cause, tmp_path):
    assert cause in refused("run", TINY, "--grid", f"optimizer=adamw,{name}", "--out", tmp_path)
    assert not run_folders(tmp_path)


def test_a_search_tunes_each_optimiser_alike(tmp_path):
    flags = ("--grid", "optimizer=adamw,muon", "--search", "lr=1e-3,1e-2", "--set", "steps=2")
    succeed("run", TINY, *flags, "--out", tmp_path)

    tried = {(row["optimizer"], float(row["lr"])) for row in read_csv(tmp_path / "tables" / "search.csv")}
    assert tried == {(name, rate) for name in ("adamw", "muon") for rate in (1e-3, 1e-2)}
