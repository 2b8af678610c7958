"""The real commands on the stand-in GPU. Every score and time here is made up, so none is asserted."""

import json
from pathlib import Path

import pytest

from dccbench.records.folder import read_runs
from tests.null_gpu.build import DEVICE_NAME
from tests.support import ROOT, TINY, TORCHRUN, results, run_folders

pytestmark = pytest.mark.slow

MIXERS = Path(__file__).with_name("mixers.py")
SHORT = ("run", TINY, "--set", "steps=8", "--set", "drop_path=0.1", "--out", "out")
EAGER = (*SHORT, "--no-compile")


def launches(tmp_path):
    return [launch for result in results(tmp_path / "out") for launch in result["launches"]]


def test_a_search_runs_on_two_gpus_that_the_launcher_leaves_alone(on_gpu, tmp_path):
    study = ("--models", "deit_nano", "--seeds", "0,1", "--search", "lr=1e-3,1e-2", "--set", "ema_decay=0.4")
    done = on_gpu(*EAGER, *study, "--set", "precision=fp16", "--jobs", 2, NULL_GPU_COUNT=2)

    assert done.gpus_taken == ["0", "0", "1", "1"]
    assert done.process_id not in dict(done.events["context"])
    assert {(each["hardware"]["name"], each["cuda_graph"]) for each in launches(tmp_path)} == {
        (DEVICE_NAME, True)
    }
    assert [result["precision"] for result in results(tmp_path / "out")] == ["fp16"] * 4
    assert done.err.count("checking CUDA graph") == 1

    scored = on_gpu("eval", run_folders(tmp_path / "out")[-1], "--data", "digits", "--json")
    assert (scored.json["evaluated"], scored.gpus_taken) == (360, ["0"])


def test_the_first_launch_checks_the_fast_paths_and_then_takes_them_all(on_gpu, tmp_path):
    (tmp_path / "one.toml").write_text(
        'mixer = "dcc"\n[arguments]\nembed_dim = 32\ndepth = 1\npatch_size = 4'
    )
    done = on_gpu(*SHORT, "--models", "one.toml", "--set", "precision=auto", "--seeds", "0,1")

    assert [(each["compiled"], each["cuda_graph"], each["backends"]) for each in launches(tmp_path)] == [
        (True, True, ["triton"])
    ] * 2
    assert done.err.count("on this GPU, once") == 3
    assert "\nWarning" not in done.err


def test_a_path_that_disagrees_with_its_twin_is_never_used(on_gpu, tmp_path):
    command, cache = (*EAGER, "--models", "deit_nano", "--jobs", 0), tmp_path / "cache"
    on_gpu(*command, NULL_GPU_WRONG="cuda_graph", XDG_CACHE_HOME=cache)
    asked = on_gpu(*command, "--seeds", 1, "--cuda-graph", code=1, XDG_CACHE_HOME=cache)

    assert [each["cuda_graph"] for each in launches(tmp_path)] == [False]
    assert "CUDA graph gave wrong values here" in asked.err


def test_users_mixers_are_checked_apart_and_one_that_crashes_costs_its_own_run(on_gpu, tmp_path):
    models = ",".join(f"{MIXERS}:{name}" for name in ("Crashing", "Synchronising"))
    done = on_gpu(*EAGER, "--models", models, code=1)

    assert done.process_id not in dict(done.events["context"])
    assert "spoilt" in dict(done.events["capture"]).values()
    assert [
        (result["model"], result["launches"][0]["cuda_graph"]) for result in results(tmp_path / "out")
    ] == [("Synchronising", False)]


def test_a_stopped_run_resumes_and_is_captured_again(on_gpu, tmp_path):
    command = (*EAGER, "--models", f"{MIXERS}:Interrupted", "--set", "precision=fp16")
    on_gpu(*command, "--jobs", 0, code=143)
    on_gpu(*command, "--jobs", 0)

    assert [(each["first_step"], each["cuda_graph"]) for each in launches(tmp_path)] == [(0, True), (4, True)]


def test_two_ranks_take_a_gpu_each(python_on_gpu, tmp_path):
    done = python_on_gpu(*TORCHRUN, "-m", "dccbench", *EAGER, "--models", "deit_nano", NULL_GPU_COUNT=2)

    assert done.gpus_taken == ["0", "1"]
    assert [(each["hardware"]["ranks"], each["cuda_graph"]) for each in launches(tmp_path)] == [(2, True)]


def test_a_driver_that_is_too_old_is_refused_with_the_build_to_install(on_gpu, tmp_path):
    done = on_gpu(*SHORT, code=2, NULL_GPU_OLD_DRIVER=1)

    assert "Install torch's build for CUDA 12.6" in done.err
    assert not run_folders(tmp_path / "out")


def test_scaling_times_each_point_as_a_graph(on_gpu, tmp_path):
    on_gpu("scaling", "--quick", "--models", "dccnet_ti", "--only", "--time-limit", 0.02, "--out", "out")

    measured = [
        point["measured"] for point in json.loads((tmp_path / "out" / "scaling.json").read_text())["points"]
    ]
    assert {each["clock"] for each in measured if each} == {"device"}


def test_doctor_examines_the_gpu_from_processes_of_its_own(on_gpu, tmp_path):
    # With no compiler it leaves out Triton and torch.compile, which the first launch's test covers.
    done = on_gpu("doctor", TINY, "--json", code=1, CC="no-such-compiler", XDG_CACHE_HOME=tmp_path / "cache")

    states = {finding["check"]: finding["state"] for finding in done.json["findings"]}
    assert [check for check, state in states.items() if state == "failed"] == ["compiler"]
    assert states["CUDA graph"] == states["fp16"] == "passed"
    assert done.json["estimate"]["unit"] == "GPU-hours"
    assert done.process_id not in dict(done.events["context"])


@pytest.mark.slurm
def test_a_slurm_job_trains_on_the_gpu_that_it_was_given(cluster, on_gpu, tmp_path):
    site = ("--cluster", "one-gpu", "--slurm", "cpus_per_task=1", "--slurm", "memory_gb=2", "--wait")
    done = on_gpu("submit", *EAGER[1:], "--models", "deit_nano", *site)

    assert [(each["hardware"]["name"], each["cuda_graph"]) for each in launches(tmp_path)] == [
        (DEVICE_NAME, True)
    ]
    assert len(done.gpus_taken) == 1
    assert done.process_id not in dict(done.events["context"])


def test_nothing_from_the_stand_in_can_be_published(python_on_gpu):
    write = f"import pathlib; pathlib.Path({str(ROOT / 'results' / 'runs' / 'made-up')!r}).mkdir()"
    assert "made up" in python_on_gpu("-c", write, code=1).err
    published = [launch for run in read_runs(ROOT / "results") for launch in run.result.launches]

    assert published
    assert DEVICE_NAME not in {launch.hardware.name for launch in published}
