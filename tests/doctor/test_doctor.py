"""`doctor` on a CPU, with faults planted in this process for its forks to inherit."""

import json
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from dccbench.data.augment import Augmenter
from dccbench.doctor import basics, estimate
from dccbench.doctor.isolation import CheckError, isolated
from dccbench.errors import DisagreementError, InputError
from dccbench.kernels.axes import AxesFilter
from dccbench.kernels.matmul import MatmulFilter
from dccbench.records import lock
from dccbench.records.doctor import Diagnosis, GpuVerdict, Machine
from dccbench.spec.request import DoctorRequest
from dccbench.spec.suite import load_suite
from dccbench.study.expand import expand
from dccbench.training.step import Stepper
from dccbench.training.twins import STILL_STEPS, StepConfig, TwinBench
from tests.support import FAULTY, TINY, cli, needs_program, refused

BENCH = TwinBench(torch.device("cpu"), grid=(4, 4))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("DCCBENCH_BACKEND", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def by_check(done):
    return {finding["check"]: finding for finding in json.loads(done.out)["findings"]}


@pytest.mark.slow
@needs_program("g++")
def test_a_sound_machine_passes_and_gets_an_estimate(tmp_path, monkeypatch):
    # Inductor would take half a minute, and the kernels' tests cover it.
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(estimate, "TIMED_S", 0)
    shortened = ("--models", "gfnet_nano", "--seeds", "0,1", "--set", "steps=10")
    done = cli("doctor", TINY, *shortened, "--out", tmp_path / "out", "--json")

    assert done.code == 0, done.out
    found = by_check(done)
    passed = {name for name, finding in found.items() if finding["state"] == "passed"}
    assert passed >= {
        "torch",
        "ranks",
        "compiler",
        "data",
        "suite",
        "locks",
        "disk",
        "torch.compile",
        "augmentation",
    }
    assert all(found[f"back end {name}"]["speedup"] > 0 for name in ("matmul", "axes"))
    for name in ("back end triton", "CUDA graph", "fp16"):
        assert (found[name]["state"], "GPU" in found[name]["detail"]) == ("skipped", True)
    diagnosis = Diagnosis.parse(done.out, tmp_path)
    (model,) = diagnosis.estimate.models
    assert model.model == "gfnet_nano"
    assert diagnosis.estimate.hours == pytest.approx(2 * 10 * 128 / model.images_per_second / 3600)
    assert GpuVerdict.of(diagnosis.verdict.machine) == diagnosis.verdict
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.slow
def test_each_planted_fault_is_found_and_names_its_fix(tmp_path, monkeypatch, digit_folders):
    right = MatmulFilter.forward
    monkeypatch.setattr(MatmulFilter, "forward", lambda *arguments: 1.01 * right(*arguments))
    monkeypatch.setattr(AxesFilter, "forward", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    monkeypatch.setenv("CC", "no-such-compiler")
    data = shutil.copytree(digit_folders, tmp_path / "data")
    for image in data.glob("train/3/*"):
        image.write_bytes(image.read_bytes()[:40])
    done = cli("doctor", TINY, "--data", data, "--out", tmp_path)

    assert done.code == 1
    for failure, fix in [
        ("back end matmul: fp32 layers off by 1.0e-02", "DCCBENCH_BACKEND=fft"),
        ("back end axes: crashed (Killed)", "DCCBENCH_BACKEND=fft"),
        ("compiler: no C compiler: no-such-compiler", "Install gcc"),
        (f"data: {data}/train/3/", "remove it"),
        ("model dccnet_nano: crashed", "leave it out"),
    ]:
        assert fix in done.out.partition(f"Failed: {failure}")[2].splitlines()[1], failure
    rows = [" ".join(line.split()) for line in done.out.splitlines()]
    assert "torch.compile skipped it needs the compiler" in rows
    assert any(row.startswith("back end fft passed") for row in rows)


def test_a_hang_a_crash_and_an_error_are_each_a_failed_check():
    def last_words():
        os.write(2, b"illegal memory access\n")
        os._exit(3)

    for call, limit_s, cause in [
        (partial(time.sleep, 600), 0, "no answer in 0 s"),
        (last_words, 60, "status 3: illegal memory access"),
        (lambda: 1 / 0, 60, "ZeroDivisionError"),
    ]:
        with pytest.raises(CheckError, match=cause):
            isolated(call, limit_s)


@pytest.mark.parametrize(("stale_from", "measure"), [(3, "gradients"), (STILL_STEPS, "weights' change")])
def test_a_path_that_repeats_a_stale_batch_fails(monkeypatch, stale_from, measure):
    seen, real = [], Stepper.__call__

    def stale_in_bf16(self, inputs, targets, lr):
        if self.precision == "bf16":
            seen.append((inputs, targets))
            inputs, targets = seen[min(len(seen) - 1, stale_from)]
        return real(self, inputs, targets, lr)

    monkeypatch.setattr(Stepper, "__call__", stale_in_bf16)
    with pytest.raises(DisagreementError, match=f"{measure} off by"):
        BENCH.compare(StepConfig(precision="bf16"), StepConfig())


def test_a_compiler_that_changes_the_loss_fails(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda *batch: 1.01 * function(*batch))
    with pytest.raises(DisagreementError, match="gradients off by"):
        BENCH.compare(StepConfig(compiled=True), StepConfig())


def test_rounding_alone_passes():
    assert (
        "change" in BENCH.compare_backend(StepConfig("matmul", "bf16"), StepConfig(precision="bf16")).detail
    )


def test_augmentation_that_mixes_up_its_steps_fails(monkeypatch):
    right = Augmenter._change_each_image
    monkeypatch.setattr(
        Augmenter, "_change_each_image", lambda self, images, steps: right(self, images, steps[::-1])
    )
    with pytest.raises(DisagreementError, match="batches off by"):
        BENCH.compare_augmentation()


def test_locks_that_do_not_hold_and_a_full_disk_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_acquire", lambda path, held: True)
    with pytest.raises(CheckError, match="2 of 2 processes"):
        basics.check_locks(tmp_path)
    with pytest.raises(CheckError, match="where runs may need"):
        basics.check_disk(tmp_path / "not" / "yet", 2**60)


def test_a_gpu_that_torch_cannot_use_is_not_passed_over(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla V100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    done = cli("doctor", TINY, "--out", tmp_path, "--json")

    assert done.code == 1
    assert "cannot use this machine's GPU" in by_check(done)["torch"]["detail"]


@pytest.mark.parametrize(
    ("is_built", "gpus", "cause", "fix"),
    [
        (False, 0, "built without CUDA", "Install a CUDA build"),
        (True, 1, "driver is likely too old", "CUDA 12.6"),
        (True, 0, "sees no GPU", "submit to a GPU node"),
    ],
)
def test_a_job_that_asked_for_a_gpu_fails_with_the_launchers_cause(monkeypatch, is_built, gpus, cause, fix):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)

    with pytest.raises(CheckError) as raised:
        isolated(lambda: basics.check_torch("cuda"), 60)
    assert cause in raised.value.cause
    assert fix in raised.value.fix


def test_libraries_that_cannot_be_imported_are_a_finding(monkeypatch):
    monkeypatch.setitem(sys.modules, "dccbench.doctor.examination", None)
    done = cli("doctor")

    assert (done.code, "Fix: Install dccbench again" in done.out) == (1, True)


def test_hours_follow_the_slower_of_a_gpu_and_its_loader_and_both_on_a_cpu():
    suite = load_suite("cifar100", models=["dccnet_ti"])
    assumed, timed = estimate.assumed_data(suite), [estimate.Timed(*expand(suite), 1000, 0)]
    loaded, images = assumed._replace(images_per_second=250), 3 * 100 * 97 * 512

    assert estimate.add_up(suite, assumed, timed, None).hours == pytest.approx(images / 1000 / 3600)
    assert estimate.add_up(suite, loaded, timed, None).hours == pytest.approx(images / 250 / 3600)
    assert estimate.add_up(suite, loaded, timed, 4).hours == pytest.approx(4 * images / 200 / 3600)
    assert estimate.add_up(suite, assumed, [], None).hours is None
    own = replace(suite, path=TINY)
    assert estimate.add_up(own, estimate.assumed_data(own), timed, None).hours is None


def test_hours_count_every_arm_with_its_trials_and_final_runs():
    suite = load_suite("cifar100", models=["dccnet_ti", "gfnet_ti"], grid=["epochs=10,20"], search=["lr=1,2"])
    data, timed = estimate.assumed_data(suite), [estimate.Timed(arm, 1000, 0) for arm in expand(suite)]
    found = estimate.add_up(suite, data, timed, None)

    # An epoch is 97 batches of 50,000 images, and 87 of a trial's 45,000.
    assert found.hours == pytest.approx(2 * (10 + 20) * (3 * 97 + 2 * 87) * 512 / 1000 / 3600)
    assert found.models[1].model.startswith("gfnet_ti at epochs=10")
    assert "4 arm(s), each with 2 trials and 3 seed(s)" in found.assumptions[0]
    assert estimate.add_up(suite, data, timed[1:], None).hours is None


def test_a_damaged_verdict_counts_as_none(caplog):
    machine = Machine(device="cuda", name="H100", libraries={}, kernels_sha256="")
    machine.verdict_folder.mkdir(parents=True)
    (machine.verdict_folder / GpuVerdict.FILE_NAME).write_text("{")

    assert GpuVerdict.of(machine).use_triton == ()
    assert "unreadable verdict" in caplog.text


def check_suite(tmp_path, suite, **flags):
    request = DoctorRequest.of(str(suite), out=tmp_path, **flags)
    return estimate.check_suite(request, estimate.assumed_data(request.suite), "cpu")


def test_a_suite_that_run_refuses_fails_even_without_its_data(tmp_path, monkeypatch):
    (tmp_path / "leaky.py").write_text(
        FAULTY.with_suffix(".py").read_text().replace("mix(x.", "mix(x.roll(1, 0).")
    )
    assert "1 arm(s) pass" in check_suite(tmp_path, TINY, models=str(FAULTY))
    for flags, cause in [
        ({"models": f"{tmp_path}/leaky.py:Faulty"}, "batch"),
        ({"budget": ["warmup_steps=99"]}, "warmup_steps gives 99"),
        ({"init": str(tmp_path)}, "has no run of dccnet_nano"),
    ]:
        with pytest.raises(InputError, match=cause):
            check_suite(tmp_path, TINY, **flags)
    monkeypatch.setenv("FAULT_None", "exit")
    with pytest.raises(CheckError, match="faulty crashed"):
        check_suite(tmp_path, TINY, models=str(FAULTY))
    assert [path.name for path in tmp_path.iterdir()] == ["leaky.py"]


def test_mistakes_in_the_arguments_are_refused():
    assert "doctor SUITE" in refused("doctor", "--seeds", "0")
    assert "Give its suite" in refused("doctor", "outputs/studies/demo.json")
    assert "imagenet" in refused("doctor", "imagnet")
    assert "--cluster" in refused("doctor", "--slurm", "nodes=2")
    assert "nowhere" in refused("doctor", "--cluster", "nowhere")
