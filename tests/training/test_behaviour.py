"""A run is known by what it computes."""

import importlib
import signal
import sys
from collections import defaultdict

import pytest
import timm
import torch

import dccbench
from dccbench.errors import InputError
from dccbench.kernels.linear import use_onednn
from dccbench.models.mixers.fourier import FourierMixer
from dccbench.models.registry import build_model, resolve_model
from dccbench.records.behaviour import Behaviour, differing_parts
from dccbench.records.folder import read_runs
from dccbench.spec.options import Options
from dccbench.spec.run import DataSpec, RunSpec
from dccbench.spec.suite import load_suite
from dccbench.study.plan import plan
from dccbench.training import behaviour
from dccbench.training.behaviour import probe_behaviour
from dccbench.training.setup import unfuse_attention
from dccbench.training.step import Stepper
from tests.support import ROOT, TINY, cli, refused, results, run_folders, succeed

DATA = DataSpec(
    name="", layout="", classes=tuple("abcde"), train_images=99, held_out_images=9, fingerprint=""
)
MIXER = """
import torch
from torch import nn
import lab_helpers

class Mine(nn.Module):
    def __init__(self, dim, grid):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(dim))

    def forward(self, x):
        return self.gate * lab_helpers.mix(x)
"""


def probe(model="dccnet_nano", *settings):
    budget = load_suite("cifar100-deit", settings=["image_size=16", *settings]).budget
    return probe_behaviour(
        RunSpec(suite="", model=resolve_model(model, 16), seed=0, budget=budget, data=DATA)
    )


@pytest.fixture(scope="module")
def as_it_is():
    return probe()


@pytest.mark.parametrize("model", ["dccnet_nano", "deit_nano", "dynamic_filter_nano", "test_resnet"])
def test_other_kernels_and_their_rounding_are_the_same_behaviour(model, monkeypatch):
    def build_otherwise(*arguments, **keywords):
        unfuse_attention(built := build_model(*arguments, **keywords))
        use_onednn(built)
        return built

    usual = probe(model)
    monkeypatch.setenv("DCCBENCH_BACKEND", "fft")
    monkeypatch.setattr("dccbench.kernels.linear.MIN_ROWS", 1)
    monkeypatch.setattr(behaviour, "build_model", build_otherwise)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", model != "test_resnet")
    otherwise = probe(model)

    assert otherwise != usual
    assert differing_parts([usual, otherwise]) == []


def scaled(owner, name, factor):
    real = getattr(owner, name)
    return owner, name, lambda *arguments, **keywords: factor * real(*arguments, **keywords)


@pytest.mark.parametrize(
    ("edit", "parts"),
    [
        (scaled(FourierMixer, "forward", 1.03), ["network"]),
        (("dccbench.models.mixers.fourier.INIT_STD", 0.021), ["network"]),
        (("dccbench.models.backbone.NORM_EPS", 1e-3), ["network", "backbone"]),
        (("dccbench.training.optimiser.undecayed_names", lambda model: set()), ["network", "backbone"]),
        (scaled(Stepper, "_share_of_loss", 1.1), ["network", "backbone"]),
        (scaled(behaviour, "learning_rate", 1.01), ["batches"]),
    ],
)
def test_a_small_edit_shows_in_its_own_part(as_it_is, edit, parts, monkeypatch):
    monkeypatch.setattr(*edit)
    assert differing_parts([as_it_is, probe()]) == parts


def test_what_training_does_to_buffers_shows(monkeypatch):
    usual, init = probe("test_resnet"), torch.nn.BatchNorm2d.__init__
    monkeypatch.setattr(
        torch.nn.BatchNorm2d, "__init__", lambda *given, **named: init(*given, **named | {"momentum": 0.0})
    )

    assert differing_parts([usual, probe("test_resnet")]) == ["network"]


def test_torchs_way_of_drawing_a_truncated_normal_does_not_show(tmp_path, monkeypatch):
    source = MIXER.replace("torch.zeros(dim)", "nn.init.trunc_normal_(torch.empty(dim), std=0.02)")
    (tmp_path / "drawn.py").write_text(
        source.replace("import lab_helpers", "").replace("lab_helpers.mix(x)", "x.flip(1, 2)")
    )
    (tmp_path / "drawn.toml").write_text(
        'mixer = "drawn.py:Mine"\n[arguments]\nembed_dim = 8\ndepth = 1\npatch_size = 4'
    )
    usual = probe(str(tmp_path / "drawn.toml"))
    monkeypatch.setattr(
        "torch.nn.init._no_grad_trunc_normal_", lambda *given, **_: timm.layers.trunc_normal_(*given)
    )

    assert probe(str(tmp_path / "drawn.toml")) == usual


def test_two_models_at_their_own_rates_share_what_is_not_their_own(as_it_is):
    other = probe("gfnet_nano", "lr=3e-2", "epochs=20", "weight_decay=0.3")

    assert [part for part, trace in other.traces.items() if trace == as_it_is.traces[part]] == [
        "batches",
        "backbone",
    ]
    assert differing_parts([as_it_is, other, None]) == []


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A function that edits a helper on the path, and the command that trains a mixer which calls it."""
    (library := tmp_path / "library").mkdir()
    (tmp_path / "mine.py").write_text(MIXER)
    monkeypatch.syspath_prepend(library)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(expression):
        (library / "lab_helpers.py").write_text(f"def mix(x):\n    return {expression}\n")
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("lab_helpers"))

    edit("x.roll((1, 1), (1, 2))")
    return edit, (
        "run",
        TINY,
        "--models",
        f"{tmp_path}/mine.py:Mine",
        "--set",
        "steps=4",
        "--out",
        tmp_path / "out",
    )


def files(out):
    return {path: path.read_bytes() for path in out.glob("runs/*/*.*")}


def test_an_edit_behind_a_shut_gate_stops_reuse_averaging_and_scoring_and_loses_nothing(lab, tmp_path):
    edit, command = lab
    succeed(*command)
    before, (folder,) = files(tmp_path / "out"), run_folders(tmp_path / "out")
    edit("x.roll((1, 1), (1, 2))  # only a comment")
    assert "already finished" in succeed(*command).err

    edit("x.roll((1, 1), (1, 2)).abs()")
    for seeds in ("0", "1"):
        assert "the network or its training step has changed" in refused(*command, "--seeds", seeds)
    with pytest.raises(InputError, match="computes"):
        dccbench.load_model(folder, model=command[3])
    assert files(tmp_path / "out") == before


def test_a_login_node_with_no_gpu_sees_the_edit_too(lab, tmp_path):
    edit, command = lab
    succeed(*command)
    edit("x.flip(1, 2).tanh()")
    suite = load_suite(str(TINY), models=[command[3]], settings=["steps=4"], seeds="1")

    with pytest.raises(InputError, match="has changed"):
        plan(suite, tmp_path / "out", Options(device="cuda"), ranks=1, command=())


def test_a_job_that_was_planned_with_no_probe_compares_itself_with_the_other_seeds(lab, monkeypatch):
    edit, command = lab
    succeed(*command)
    edit("x.flip(1, 2).tanh()")
    monkeypatch.setattr("dccbench.study.plan.with_behaviour", list)

    assert "has changed since this model's runs here were begun" in cli(*command, "--seeds", 1).err


def test_an_older_releases_run_of_a_mixer_that_exempts_weights_is_not_reused(lab, tmp_path):
    _, command = lab
    marked = "torch.zeros(1, dim))\n        self.gate._no_weight_decay = True"
    (tmp_path / "mine.py").write_text(MIXER.replace("torch.zeros(dim))", marked))
    succeed(*command)
    Behaviour.remove(run_folders(tmp_path / "out")[0])

    assert "they decayed weights that the model exempts" in refused(*command)


def test_a_stopped_run_is_not_resumed_with_other_code(lab, monkeypatch):
    (edit, command), real = lab, Stepper.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "__call__", lambda *step: signal.raise_signal(signal.SIGTERM) or real(*step))
        assert cli(*command).code == 143
    edit("x.flip(1, 2).tanh()")

    assert "has changed" in refused(*command)


def test_a_run_that_failed_unsaved_is_trained_with_the_mended_code(lab, tmp_path, monkeypatch):
    edit, command = lab
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "__call__", lambda *_: 1 / 0)
        assert cli(*command).code == 1
    edit("x.flip(1, 2).tanh()")

    succeed(*command)
    assert len(results(tmp_path / "out")) == 1


def test_an_edit_while_a_run_waits_fails_that_run(lab, tmp_path, monkeypatch):
    edit, command = lab
    monkeypatch.setattr("dccbench.training.loop.keep_outputs", lambda *_: edit("x.flip(1, 2).tanh()"))
    done = cli(*command, "--seeds", "0,1")

    assert (done.code, len(results(tmp_path / "out"))) == (1, 1)
    assert "has changed since this run was planned" in done.err


@pytest.mark.parametrize(("has_probe", "cause"), [(True, "has changed"), (False, "parameters")])
def test_an_edited_timm_network_is_not_taken_for_its_old_run(has_probe, cause, tmp_path, monkeypatch):
    command = (
        "run",
        TINY,
        "--models",
        "test_convnext",
        "--set",
        "image_size=32",
        "--set",
        "steps=1",
        "--out",
        tmp_path,
    )
    succeed(*command)
    if not has_probe:
        Behaviour.remove(run_folders(tmp_path)[0])
    assert "already finished" in succeed(*command).err

    create, edit = timm.create_model, {"act_layer": "tanh"} if has_probe else {"dims": (8, 8, 8, 8)}
    monkeypatch.setattr(timm, "create_model", lambda *given, **named: create(*given, **named | edit))
    assert cause in refused(*command)


@pytest.mark.slow
def test_every_published_run_has_a_probe_and_todays_code_computes_the_same():
    """The stored probes were made at each run's own commit, so this also holds them across machines."""
    by_subject = defaultdict(list)
    for run in read_runs(ROOT / "results"):
        stored = Behaviour.read(run.folder)
        by_subject[stored.traces["network"].subject].append((run.spec, stored))

    assert len(by_subject) > 10
    for subject, runs in by_subject.items():
        today = probe_behaviour(runs[0][0])
        assert today.traces["network"].subject == subject
        assert differing_parts([today, *(stored for _, stored in runs)]) == [], runs[0][0].name
