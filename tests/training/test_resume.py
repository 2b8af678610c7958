"""Faults on one machine. A run that survives one must end exactly as an unbroken run does."""

import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from dccbench.records.atomic import write_atomically
from dccbench.records.correct import Correct
from dccbench.records.curve import read_curve
from dccbench.training import checkpoints
from dccbench.training.step import Stepper
from tests.support import (
    BRAKED,
    TINY,
    TORCHRUN,
    cli,
    fork,
    outcome,
    results,
    run_folders,
    start,
    statuses,
    succeed,
    wait_until,
)
from tests.training.test_recipes import WITH_RECIPE

RUN = ("run", TINY, "--models", BRAKED, "--set", "crop=random_resized")
EVERY_STEP = ("--checkpoint-minutes", "0")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    succeed(*RUN, "--out", out)
    return outcome(out)


@pytest.fixture
def during_step(monkeypatch):
    """Schedule actions by the number of steps that this process has taken."""
    actions, taken, real = {}, [], Stepper.__call__

    def step(self, *arguments):
        taken.append(None)
        actions.get(len(taken), lambda: None)()
        return real(self, *arguments)

    monkeypatch.setattr(Stepper, "__call__", step)
    return actions


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def first_steps(out):
    return [launch["first_step"] for launch in results(out)[0]["launches"]]


def start_braked(tmp_path, *flags):
    """Start a slow run in a process group of its own, and return once it has a checkpoint."""
    (brake := tmp_path / "brake").touch()
    log = tmp_path / "log"
    process = fork(
        *RUN,
        "--out",
        tmp_path,
        *EVERY_STEP,
        *flags,
        log=log,
        before=lambda: os.environ.update(BRAKE=str(brake)),
    )
    wait_until(lambda: list(tmp_path.glob("runs/*/checkpoint-*")) or not process.is_alive())
    assert process.is_alive(), log.read_text()
    return process


def exit_code(process):
    """`join` would also wait for any loader workers that outlive it."""
    wait_until(lambda: not process.is_alive())
    return process.exitcode


@pytest.mark.slow
def test_stopping_mid_epoch_and_at_an_epochs_end(tmp_path, unbroken, during_step):
    during_step.update({1: ctrl_c, 11: ctrl_c, 15: lambda: signal.raise_signal(signal.SIGTERM), 23: ctrl_c})
    codes = [cli(*RUN, "--out", tmp_path, "--workers", workers).code for workers in (0, 2, 0, 1, 0)]

    assert codes == [130, 130, 143, 130, 0]
    assert outcome(tmp_path) == unbroken
    assert first_steps(tmp_path) == [0, 1, 11, 15, 23]
    assert statuses(tmp_path)[0]["restarts"] == 4
    assert not list(tmp_path.glob("runs/*/checkpoint-*"))


@pytest.mark.parametrize(
    "flags",
    [
        ("--set", "precision=fp16"),
        ("--models", "test_resnet", "--set", "drop_path=0.2"),
        ("--models", "test_resnet", "--eval-every", "0.02", *WITH_RECIPE),
    ],
)
def test_the_loss_scale_batch_norm_and_the_average_resume_too(tmp_path, during_step, flags):
    during_step[5] = ctrl_c
    short = (*RUN, *flags, "--set", "steps=14", "--set", "batch_size=16")
    assert cli(*short, "--out", tmp_path / "broken").code == 130
    for name in ("broken", "whole"):
        succeed(*short, "--out", tmp_path / name)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_resumed_run_keeps_its_precision_on_another_machine(tmp_path, during_step, monkeypatch):
    during_step[2] = ctrl_c
    auto = (*RUN, "--set", "precision=auto", "--set", "steps=4", "--out", tmp_path)
    for flags in ("avx2", "avx512_bf16"):
        monkeypatch.setattr("dccbench.runtime.hardware._cpu_fact", lambda key, flags=flags: flags)
        cli(*auto)
    assert (results(tmp_path)[0]["precision"], first_steps(tmp_path)) == ("fp32", [0, 2])


def test_ctrl_c_to_the_whole_process_group_saves_and_says_how_to_go_on(tmp_path, unbroken):
    process = start_braked(tmp_path, "--workers", "2")
    assert statuses(tmp_path)[0]["state"] == "running"
    os.killpg(process.pid, signal.SIGINT)

    assert exit_code(process) == 130
    output = (tmp_path / "log").read_text()
    assert "launch the same command again" in output
    assert "Traceback" not in output
    assert (statuses(tmp_path)[0]["state"], statuses(tmp_path)[0]["reason"]) == ("stopped", "saved on SIGINT")
    succeed(*RUN, "--out", tmp_path)
    assert outcome(tmp_path) == unbroken


def test_a_live_owners_lock_blocks_and_a_killed_ones_does_not(tmp_path, unbroken):
    process = start_braked(tmp_path, "--workers", "2")
    os.kill(process.pid, signal.SIGSTOP)
    second = cli(*RUN, "--out", tmp_path)
    assert second.code == 2
    assert "another process is training" in second.err

    process.kill()  # its workers live on for a moment
    exit_code(process)
    assert statuses(tmp_path)[0]["state"] == "stopped"
    assert "resuming from step" in succeed(*RUN, "--out", tmp_path).err
    assert outcome(tmp_path) == unbroken


@pytest.mark.parametrize(("target", "resumes_at"), [("checkpoint-000000013", 12), ("result.json", 23)])
def test_kill_9_in_the_middle_of_writing(tmp_path, unbroken, target, resumes_at):
    def die_in_fsync(descriptor):
        if target in Path(f"/proc/self/fd/{descriptor}").readlink().name:
            os.ftruncate(descriptor, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    flags = ("--out", tmp_path, *EVERY_STEP)
    process = fork(*RUN, *flags, log=tmp_path / "log", before=lambda: setattr(os, "fsync", die_in_fsync))
    assert exit_code(process) == -signal.SIGKILL
    assert not results(tmp_path)

    succeed(*RUN, "--out", tmp_path)
    assert outcome(tmp_path) == unbroken
    assert first_steps(tmp_path) == [0, resumes_at]
    assert not list(tmp_path.glob("runs/*/.*.safetensors.*"))


def zero_a_block(content):
    middle = len(content) // 2
    return content[:middle] + bytes(512) + content[middle + 512 :]


DAMAGE = {
    "emptied": lambda content: b"",
    "cut in its header": lambda content: content[:100],
    "a byte short": lambda content: content[:-1],
    "a zeroed block": zero_a_block,
    "one bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "another step": lambda content: content.replace(b'"step\\":13,', b'"step\\":11,'),
    "another version": lambda content: content.replace(b'version\\":2', b'version\\":3'),
    "another name": lambda content: content.replace(b"model.pos_embed", b"model.pos_embec"),
}


@pytest.fixture(scope="module")
def stopped_at_13(tmp_path_factory):
    out, real, taken = tmp_path_factory.mktemp("stopped"), Stepper.__call__, itertools.count(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "__call__", lambda *step: (next(taken) == 13 and ctrl_c()) or real(*step))
        cli(*RUN, "--out", out, *EVERY_STEP)
    return out


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over(tmp_path, stopped_at_13, damage, caplog):
    folder = shutil.copytree(run_folders(stopped_at_13)[0], tmp_path / "run")
    older, newest = sorted(folder.glob("checkpoint-*"))
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))

    assert checkpoints.newest_whole_checkpoint(folder).path == older
    assert f"{newest.name} is damaged" in caplog.text


def test_a_run_with_a_damaged_checkpoint_falls_back_and_says_so(tmp_path, unbroken, stopped_at_13):
    shutil.copytree(stopped_at_13, tmp_path, dirs_exist_ok=True)
    _, newest = sorted(tmp_path.glob("runs/*/checkpoint-*"))
    newest.write_bytes(zero_a_block(newest.read_bytes()))

    message = succeed(*RUN, "--out", tmp_path).err

    assert f"{newest.name} is damaged" in message
    assert "resuming from step 12" in message
    assert outcome(tmp_path) == unbroken


def write_to_a_full_disk(path, content):
    """The kernel cuts the write short. The limit binds the whole process, so it lasts no longer."""
    # Python ignores this signal, but once Triton has compiled, LLVM answers it by resetting Ctrl-C's handler.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        write_atomically(path, content)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_keeps_the_last_whole_checkpoint_and_says_so(tmp_path, unbroken, during_step):
    with pytest.MonkeyPatch.context() as patch:
        during_step[6] = lambda: patch.setattr(checkpoints, "write_atomically", write_to_a_full_disk)
        during_step[9] = ctrl_c
        done = cli(*RUN, "--out", tmp_path, *EVERY_STEP)

    assert done.code == 130, done.err
    assert "Could not save a checkpoint at step 6" in done.err
    assert "The last whole one is checkpoint-000000005" in done.err
    assert "saved at step 9" not in done.err
    assert "resuming from step 5" in succeed(*RUN, "--out", tmp_path).err
    assert outcome(tmp_path) == unbroken


def test_a_launch_that_could_save_nothing_fails_at_the_time_limit(tmp_path, during_step, monkeypatch):
    monkeypatch.setattr("dccbench.training.checkpoints.save_checkpoint", lambda *arguments: False)
    during_step[3] = lambda: signal.raise_signal(signal.SIGUSR2)
    cli(*RUN, "--out", tmp_path)
    (status,) = statuses(tmp_path)
    assert status["state"] == "failed"
    assert "without saving" in status["reason"]


def test_files_that_a_crash_left_unflushed_stop_nothing(tmp_path, unbroken, stopped_at_13):
    shutil.copytree(stopped_at_13, tmp_path, dirs_exist_ok=True)
    next(tmp_path.glob("runs/*/progress.json")).write_text("")
    next(tmp_path.glob("runs/*/curve.jsonl")).write_bytes(bytes(100))

    assert len(statuses(tmp_path)) == 1
    succeed(*RUN, "--out", tmp_path)
    assert outcome(tmp_path) == unbroken


def test_starting_weights_that_changed_after_planning_fail_the_run(tmp_path, during_step):
    succeed(*RUN, "--set", "steps=1", "--out", tmp_path / "source")
    (weights,) = tmp_path.glob("source/runs/*/weights.safetensors")
    during_step[2] = lambda: weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))

    done = cli(*RUN, "--set", "steps=1", "--seeds", "0,1", "--init", weights, "--out", tmp_path)

    assert [status["state"] for status in statuses(tmp_path)] == ["finished", "failed"]
    assert "has changed" in done.err


@pytest.mark.slow
def test_two_ranks_under_torchrun_train_as_one_does_and_resume_its_run(tmp_path, during_step):
    models = ("--models", "gfnet_nano,dccnet_nano,deit_nano")
    flags = ("run", TINY, "--set", "batch_size=127", *WITH_RECIPE, *models, "--out")
    during_step[7] = ctrl_c
    assert cli(*flags, tmp_path / "two").code == 130
    process = start(*flags, tmp_path / "two", launcher=TORCHRUN)
    succeed(*flags, tmp_path / "one")
    output = process.communicate()[0]

    assert process.returncode == 0, output
    assert output.count("Tables:") == 1
    ranks = [[launch["hardware"]["ranks"] for launch in two["launches"]] for two in results(tmp_path / "two")]
    assert ranks == [[2], [2], [1, 2]]
    for one, two in zip(results(tmp_path / "one"), results(tmp_path / "two"), strict=True):
        for key in ("batch_fingerprint", "pixel_checksum", "evaluated"):
            assert two[key] == one[key]
        assert two["train_loss"] == pytest.approx(one["train_loss"], rel=1e-4)
        assert two["top1"] == pytest.approx(one["top1"], abs=0.6)
    for one, two in zip(run_folders(tmp_path / "one"), run_folders(tmp_path / "two"), strict=True):
        assert (Correct.read(one).flags() != Correct.read(two).flags()).sum() <= 2
        assert read_curve(two)[-1].held_out_loss == pytest.approx(read_curve(one)[-1].held_out_loss, rel=1e-3)
