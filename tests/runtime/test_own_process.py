"""Each run in a process of its own, and several at once."""

import logging
import os
import shutil
import signal
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import timm
import torch

import dccbench
from dccbench.records.formats import Failure
from dccbench.runtime import hardware, processes
from dccbench.spec.suite import load_suite
from dccbench.study import driver
from tests.support import (
    FAULTY,
    TINY,
    cli,
    fork,
    outcome,
    refused,
    results,
    run_folders,
    statuses,
    succeed,
    wait_until,
)

RUN = ("run", TINY, "--models", FAULTY, "--set", "steps=4", "--set", "batch_size=16", "--seeds", "0,1,2")


@pytest.fixture(scope="module")
def in_this_process(tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    succeed(*RUN, "--out", out, "--jobs", 0)
    return outcome(out)


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def by_seed(*faults):
        monkeypatch.setenv("MEETING", str(tmp_path / "meeting"))
        for seed, fault in enumerate(faults):
            monkeypatch.setenv(f"FAULT_{seed}", fault)

    return by_seed


def trainers(tmp_path):
    return [int(path.name) for path in tmp_path.glob("meeting/*")]


def is_alive(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def start_two_stalled(tmp_path, plant):
    plant("stall", "stall")
    process = fork(*RUN, "--out", tmp_path, "--jobs", 2, log=tmp_path / "log")
    wait_until(lambda: len(trainers(tmp_path)) == 2 or not process.is_alive())
    assert process.is_alive(), (tmp_path / "log").read_text()
    return process


@pytest.mark.slow
def test_a_crash_costs_one_run_and_is_its_failure(tmp_path, plant):
    plant("segfault", "kill", "exit")
    done = cli(*RUN, "--seeds", "0,1,2,3", "--out", tmp_path, "--jobs", 1)

    assert done.code == 1
    assert [(status["state"], status["reason"]) for status in statuses(tmp_path)] == [
        ("failed", "its process crashed (Segmentation fault)"),
        ("failed", "its process crashed (Killed), as when the machine runs out of memory"),
        ("failed", "its process exited with status 0"),
        ("finished", None),
    ]
    assert 'faulty.py", line' in Failure.read(run_folders(tmp_path)[0]).traceback


@pytest.mark.parametrize("rule", ["", 'match = {macs = "gfnet_nano"}'])
def test_a_mixer_that_crashes_in_its_checks_costs_its_own_runs_alone(tmp_path, monkeypatch, rule):
    monkeypatch.setenv("FAULT_None", "exit")
    (suite := tmp_path / "suite.toml").write_text(f'extends = "{TINY}"\n{rule}')
    done = cli(
        "run",
        suite,
        *RUN[2:],
        "--models",
        f"{FAULTY},gfnet_nano",
        "--seeds",
        0,
        "--out",
        tmp_path,
        "--jobs",
        1,
    )

    assert done.code == 1
    assert [status["reason"] for status in statuses(tmp_path)] == ["its process exited with status 0", None]


def test_runs_at_once_give_the_same_bits_and_speak_through_the_caller(
    tmp_path, plant, in_this_process, caplog, capsys
):
    plant("meet", "meet", "print")
    with caplog.at_level(logging.INFO, "dccbench"):
        budget = {"steps": 4, "batch_size": 16}
        dccbench.run(TINY, models=FAULTY, budget=budget, seeds=range(3), out=tmp_path, jobs=2)

    assert outcome(tmp_path) == in_this_process
    assert os.getpid() not in trainers(tmp_path)
    assert {result["launches"][0]["runs_at_once"] for result in results(tmp_path)} == {2}
    assert all(f"{name}: step 4/4" in caplog.text for name in in_this_process)
    assert capsys.readouterr().out == "from the mixer\n" * 4


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_stop_saves_every_run(tmp_path, plant, in_this_process, send, number):
    process = start_two_stalled(tmp_path, plant)
    send(process.pid, number)
    process.join()

    assert process.exitcode == 128 + number
    saved = f"saved on {number.name}"
    assert [status["reason"] for status in statuses(tmp_path)] == [saved, saved, "not started"]
    plant("", "")
    assert succeed(*RUN, "--out", tmp_path).err.count("resuming from step 1") == 2
    assert outcome(tmp_path) == in_this_process


def test_a_killed_command_leaves_no_trainer(tmp_path, plant):
    process = start_two_stalled(tmp_path, plant)
    process.kill()
    process.join()

    wait_until(lambda: not any(map(is_alive, trainers(tmp_path))))
    assert [status["state"] for status in statuses(tmp_path)] == ["stopped", "stopped", "pending"]


@pytest.mark.slow
def test_where_forking_is_unsafe_a_new_interpreter_starts_the_runs(
    tmp_path, plant, in_this_process, monkeypatch
):
    monkeypatch.setattr(processes, "can_fork", lambda: False)
    monkeypatch.setattr("dccbench.study.pool.execute", None)  # a fork of this process would fail
    process = start_two_stalled(tmp_path, plant)
    process.terminate()
    process.join()

    assert process.exitcode == 143
    assert (tmp_path / "log").read_text().count("stopped by SIGTERM and saved at step 1") == 2
    plant("", "")
    succeed(*RUN, "--out", tmp_path, "--jobs", 1)
    assert outcome(tmp_path) == in_this_process


def test_a_fork_can_use_threads_after_its_parent_has():
    def add_up(tell=None):
        torch.set_num_threads(2)
        return torch.ones(2**20).sum().item()

    threads = torch.get_num_threads()
    try:
        add_up()
        with closing(processes.fork(add_up)) as child:
            wait_until(child.has_ended)
    finally:
        torch.set_num_threads(threads)
    assert child.result() == 2**20


@pytest.mark.parametrize("can_fork", [True, False])
def test_an_isolated_call_gives_its_value_its_error_or_its_end(monkeypatch, can_fork):
    monkeypatch.setattr(processes, "can_fork", lambda: can_fork)
    assert processes.run_isolated(os.getppid) == os.getpid()
    with pytest.raises(ValueError, match="one"):
        processes.run_isolated(partial(int, "one"))
    with pytest.raises(processes.CrashError) as crashed:
        processes.run_isolated(partial(signal.raise_signal, signal.SIGKILL))
    assert crashed.value.signal == signal.SIGKILL
    with pytest.raises(processes.CrashError, match="no answer"):
        processes.run_isolated(partial(time.sleep, 600), timeout_s=0)


def test_the_launcher_runs_none_of_a_users_code(tmp_path):
    notes_its_process = f"\nPath({str(tmp_path)!r}, f'imported-by-{{os.getpid()}}').touch()\n"
    (tmp_path / "faulty.py").write_text(FAULTY.with_suffix(".py").read_text() + notes_its_process)
    model = shutil.copy(FAULTY, tmp_path)
    (suite := tmp_path / "suite.toml").write_text(f'extends = "{TINY}"\nmatch = {{params = "faulty.toml"}}')
    flags = ("--models", f"{model},gfnet_nano", "--seeds", 0, "--micro-batch", 1, "--jobs", 1)
    succeed("run", suite, *RUN[2:], *flags, "--out", tmp_path)

    assert any(tmp_path.glob("imported-by-*"))
    assert not (tmp_path / f"imported-by-{os.getpid()}").exists()


def test_an_error_that_is_no_runs_own_reaches_the_caller(tmp_path, monkeypatch):
    def no_locks(file):
        raise dccbench.InputError("cannot be locked")

    monkeypatch.setattr("dccbench.records.lock._try_record_lock", no_locks)
    assert cli(*RUN, "--out", tmp_path, "--jobs", 1).err.endswith("Error: cannot be locked\n")


def test_ranks_train_one_run_at_a_time(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "torchrun" in refused(*RUN, "--jobs", 2)


def test_a_model_that_only_the_caller_knows_stays_in_its_process(monkeypatch):
    monkeypatch.setattr("dccbench.spec.options.DEFAULT_JOBS", 1)
    monkeypatch.setattr(processes, "can_fork", lambda: False)
    suite = load_suite(str(TINY), models=["dccnet_nano", "test_vit"])
    assert driver._count_jobs(None, suite) == 1
    monkeypatch.setattr(timm.model_entrypoint("test_vit"), "__module__", "__main__")
    assert driver._count_jobs(None, suite) == 0


@pytest.mark.parametrize(
    ("at_once", "shares"), [(1, [None]), (3, [0.4, None, 0.4]), (4, [0.4, 0.4, 0.4, 0.4])]
)
def test_runs_take_turns_over_two_gpus_and_share_their_memory(monkeypatch, at_once, shares):
    caps = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: caps.append(None))
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda share, device: caps.__setitem__(-1, share)
    )
    assert [hardware.take_a_gpu(place, at_once).index for place in range(at_once)] == [0, 1, 0, 1][:at_once]
    assert caps == shares


@pytest.mark.gpu
def test_runs_share_a_gpu_that_the_caller_has_used(tmp_path, plant):
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    plant("meet", "meet", "segfault")
    cli(*RUN, "--out", tmp_path, "--jobs", 2, "--no-compile", "--no-cuda-graph")

    assert [status["state"] for status in statuses(tmp_path)] == ["finished", "finished", "failed"]
    assert {result["launches"][0]["hardware"]["device"] for result in results(tmp_path)} == {"cuda"}
