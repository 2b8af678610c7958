"""dccbench from Python."""

import json
import logging
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import dccbench
from dccbench.api import RunOptions
from dccbench.spec.request import RunRequest
from dccbench.training.step import Stepper
from tests.support import BRAKED, ROOT, TINY, outcome, read_csv, results, succeed

SHORT = {"budget": {"steps": 3, "batch_size": 16}, "models": BRAKED}


def python(*arguments, cwd=ROOT):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_the_manuals_example_runs_as_a_script_with_no_main_guard(tmp_path):
    script = ROOT / "docs" / "example" / "compare.py"
    done = python(script, cwd=tmp_path)

    assert script.read_text() in (ROOT / "docs" / "python.md").read_text()
    assert re.search(r"dccnet_nano +gfnet_nano( +-?[\d.]+){3} ", done.stdout)
    assert done.stdout.endswith("This image shows a 0\n")
    assert "[4/4] gfnet_nano-seed1" in done.stderr


def test_importing_loads_no_library_and_reading_results_no_torch():
    python(
        "-c",
        "import random, sys; state = random.getstate(); before = set(sys.modules); import dccbench\n"
        "new = {name.split('.')[0] for name in sys.modules.keys() - before}\n"
        "assert new - sys.stdlib_module_names == {'dccbench'}\n"
        "assert len(dccbench.load_results('results').runs) and 'torch' not in sys.modules\n"
        "assert random.getstate() == state",
    )


def test_every_flag_is_a_keyword():
    assert RunOptions.__annotations__.keys() == RunRequest.model_fields.keys() - {"suite"}


def test_a_run_returns_its_own_results_and_records_a_command_that_repeats_it(tmp_path):
    dccbench.run(TINY, out=tmp_path / "api", seeds=7, **SHORT)
    budget = {"steps": np.int64(3), "lr": np.float64(1e-3), "mean": (0.5, 0.5, 0.5), "crop": "none"}
    got = dccbench.run(
        TINY,
        models=[BRAKED],
        seeds=np.arange(2),
        budget=budget,
        out=tmp_path / "api",
        compile=False,
        threads=1,
    )

    assert got.runs.seed.tolist() == [0, 1]
    assert got.summary.top1.tolist() == pytest.approx([got.runs.top1.mean()])
    assert got.curves().step.tolist() == [1, 2, 3] * 2
    assert len(dccbench.load_results(tmp_path / "api").runs) == 3
    assert len(read_csv(tmp_path / "api" / "tables" / "summary.csv")) == 2
    _, *command = results(tmp_path / "api")[0]["launches"][0]["command"]
    succeed(*command, "--out", tmp_path / "cli")
    assert len(outcome(tmp_path / "cli")) == 2
    assert all(outcome(tmp_path / "api")[name] == same for name, same in outcome(tmp_path / "cli").items())


def process_state():
    logger = logging.getLogger("dccbench")
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2:],
        torch.get_rng_state().tolist(),
        (
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.backends.cudnn.benchmark,
        ),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)],
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        (logger.level, list(logger.handlers), logger.propagate),
        dict(os.environ),
    )


@pytest.fixture
def unusual_caller():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.set_default_dtype(torch.float64)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    with torch.inference_mode():
        yield
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    out = tmp_path_factory.mktemp("usual")
    dccbench.run(TINY, out=out, **SHORT)
    return outcome(out)


def test_the_caller_and_the_run_leave_each_other_alone(tmp_path, usual, unusual_caller, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    before = process_state()

    got = dccbench.run(TINY, out=tmp_path, **SHORT)
    dccbench.load_model(got.runs.folder.iloc[0], model=BRAKED)
    dccbench.profile("dccnet_nano", size=8)
    dccbench.submit(TINY, cluster="cpu", dry_run=True, out=tmp_path / "dry", **SHORT)

    assert process_state() == before
    assert outcome(tmp_path) == usual


def test_a_run_works_from_another_thread(tmp_path, usual):
    with ThreadPoolExecutor() as pool:
        pool.submit(dccbench.run, TINY, out=tmp_path, **SHORT).result()
    assert outcome(tmp_path) == usual


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_raises_after_saving_and_the_same_call_goes_on(tmp_path, usual, number):
    real, before = Stepper.__call__, process_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "__call__", lambda *step: signal.raise_signal(number) or real(*step))
        with pytest.raises(KeyboardInterrupt, match="same call"):
            dccbench.run(TINY, out=tmp_path, **SHORT)

    assert process_state() == before
    assert dccbench.load_results(tmp_path).runs.state.tolist() == ["stopped"]
    dccbench.run(TINY, out=tmp_path, **SHORT)
    assert outcome(tmp_path) == usual


def test_a_signal_in_the_last_step_lets_the_run_finish_and_still_stops_the_caller(tmp_path, monkeypatch):
    real = Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda *step: signal.raise_signal(signal.SIGTERM) or real(*step))
    with pytest.raises(KeyboardInterrupt):
        dccbench.run(TINY, out=tmp_path, models=BRAKED, budget={"steps": 1})

    assert read_csv(tmp_path / "tables" / "summary.csv")[0]["seeds"] == "1"
    succeed("run", TINY, "--out", tmp_path, "--models", BRAKED, "--set", "steps=1", "--seeds", 1)


def test_workers_do_not_run_the_callers_script_again_whatever_its_start_method(tmp_path, monkeypatch):
    def refuse(process):
        raise AssertionError("a spawned worker imports __main__")

    monkeypatch.setattr(multiprocessing.context.SpawnProcess, "start", refuse)
    usual = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        got = dccbench.run(
            TINY, out=tmp_path, models=BRAKED, budget={"steps": 1, "crop": "random_resized"}, workers=1
        )
    finally:
        multiprocessing.set_start_method(usual, force=True)
    assert got.runs.state.tolist() == ["finished"]


def test_a_folder_whose_name_is_not_utf8_costs_only_the_events(tmp_path, caplog):
    got = dccbench.run(TINY, out=tmp_path / os.fsdecode(b"caf\xe9"), **SHORT)

    assert caplog.text.count("without TensorBoard") == 1
    assert not dccbench.load_model(got.runs.folder.iloc[0], model=BRAKED).training


def test_a_failed_run_raises_with_the_others_results(tmp_path, monkeypatch):
    real, failures = Stepper.__call__, [ZeroDivisionError("the first run")]

    def fail_once(*step):
        if failures:
            raise failures.pop()
        return real(*step)

    monkeypatch.setattr(Stepper, "__call__", fail_once)
    with pytest.raises(dccbench.RunsFailedError, match=r"braked-seed0-\w+: ZeroDivisionError") as raised:
        dccbench.run(TINY, out=tmp_path, seeds=range(2), **SHORT)
    assert raised.value.results.runs.state.tolist() == ["failed", "finished"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"steps": 1}, "unknown key 'steps'"),
        ({"seeds": [0.5]}, "whole numbers"),
        ({"seeds": []}, "empty"),
        ({"models": []}, "empty"),
        ({"models": [3]}, "should be a valid string"),
        ({"models": [torch.nn.Identity()]}, "not an instance"),
        ({"budget": {"epoch": 1}}, "Did you mean 'epochs'"),
        ({"budget": {"lr": None}}, "lr should be a valid number"),
        ({"budget": {"lr": "1e-3"}}, "lr should be a valid number"),
        ({"budget": {"lr": float("nan")}}, "finite"),
        ({"device": "gpu"}, "'cpu' or 'cuda'"),
        ({"threads": 0}, "threads should be"),
    ],
)
def test_a_mistake_raises_and_writes_nothing(tmp_path, options, words):
    with pytest.raises(dccbench.InputError, match=words):
        dccbench.run("demo", out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_dry_run_gives_the_runs_and_the_script(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    slurm = {"account": 123, "setup": ['echo "a b"'], "sbatch": {"exclusive": True}}
    submitted = dccbench.submit(TINY, cluster="cpu", slurm=slurm, dry_run=True, out=tmp_path, seeds=[0, 1])

    assert [(run.state, run.steps) for run in submitted.runs] == [("to queue", 24)] * 2
    assert {"#SBATCH --account=123", "#SBATCH --exclusive", 'echo "a b"'} <= set(
        submitted.script.splitlines()
    )


def test_profile_gives_the_commands_counts():
    frame = dccbench.profile(["dccnet_nano"], "gfnet_nano", size=8, classes=10)
    printed = json.loads(
        succeed("profile", "dccnet_nano", "gfnet_nano", "--size", 8, "--classes", 10, "--json").out
    )

    assert frame.to_dict("records") == printed
    assert frame.params[0] > frame.params[1] > 0
