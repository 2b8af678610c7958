"""Timing and limits. Wherever a test depends on a time, the clock is a made-up one."""

import resource
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from dccbench.records.scaling import MODES, Network, Overrun, Scaling, SweepPoint
from dccbench.runtime.memory import MIB, capped, free_bytes
from dccbench.scaling import sweep as sweeping
from dccbench.scaling import timing
from dccbench.scaling.sweep import foresee
from dccbench.scaling.workload import Workload
from dccbench.training.graph import CaptureError
from tests.made_up_sweeps import empty_sweep, measurement, paper_model, settings
from tests.support import FIXTURES

CPU = torch.device("cpu")
TINY = Network(width=8, depth=1, patch_size=1, classes=2, reduction=2, heads=2)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def sweep(record, device):
    sweeping.prepare(device)
    return sweeping.sweep(record, device, save=lambda record: None)


def outcomes(record, mixer):
    points = record.series(mixer, "mixer", "forward")
    return ["ok" if point.measured else (point.overrun.limit, point.overrun.basis) for point in points]


def test_a_slow_first_pass_is_left_out_of_the_median(clock):
    seconds = iter([50, 2, 1, 4])

    def run():
        clock.now += next(seconds)

    workload = SimpleNamespace(run=run, device=CPU, resident_bytes=MIB)

    measured = timing.measure(workload, time_limit_s=8, sample_for_s=1)

    assert (measured.q1_ms, measured.median_ms, measured.q3_ms, measured.samples) == (1500, 2000, 3000, 3)


@pytest.fixture
def gpu(clock, monkeypatch):
    """A stand-in: a pass takes 125 ms to launch 3 ms of kernels, and the first one also tunes them."""
    gpu = SimpleNamespace(passes=0, peak=0, now_ms=0)

    def run():
        clock.now += 0.125 if gpu.passes else 60
        gpu.peak = max(gpu.peak, (12 if gpu.passes else 500) * MIB)
        gpu.passes += 1

    def replay():
        clock.now += 0.125
        gpu.now_ms += 3

    def event(enable_timing):
        made = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: end.at - made.at)
        made.record = lambda: setattr(made, "at", gpu.now_ms)
        return made

    monkeypatch.setattr(timing, "run_on", lambda stream, call: call())
    monkeypatch.setattr(timing, "capture", lambda call, stream: (SimpleNamespace(replay=replay), None))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: setattr(gpu, "peak", 0))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10 * MIB)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: gpu.peak)
    return SimpleNamespace(run=run, device=torch.device("cuda"), resident_bytes=MIB)


def test_a_gpus_time_is_a_graphs_replay_and_its_peak_is_read_after_warming_up(gpu):
    measured = timing.measure(gpu, time_limit_s=5, sample_for_s=1)

    assert (measured.median_ms, measured.clock, measured.samples, measured.peak_mib) == (3, "device", 8, 3)


def test_a_pass_that_cannot_be_captured_is_timed_by_the_wall_clock_and_says_so(gpu, monkeypatch):
    monkeypatch.setattr(timing, "capture", Mock(side_effect=CaptureError))
    measured = timing.measure(gpu, time_limit_s=5, sample_for_s=1)

    assert (measured.median_ms, measured.clock) == (125, "wall")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_real_gpus_pass_is_captured(mode):
    workload = Workload.build(
        paper_model("dcc"), "mixer", mode, 14, settings(precision="fp16"), torch.device("cuda")
    )
    assert timing.measure(workload, time_limit_s=1e6, sample_for_s=0.01).clock == "device"


def test_an_early_record_reads_as_timed_by_the_wall_clock():
    points = Scaling.read(FIXTURES / "v1" / "scaling").points
    assert {(p.measured.clock, p.measured.input_precision) for p in points if p.measured} == {("wall", None)}


def test_sizes_over_the_time_limit_are_recorded_and_the_sweep_goes_on(clock, monkeypatch):
    def run(workload):
        side, name = workload.batch.shape[2], type(workload.module).__name__
        clock.now += {"GlobalFilter": 1 if side < 8 else 1000, "Attention": 20}.get(name, 1)

    monkeypatch.setattr(Workload, "run", run)

    *_, record = sweep(empty_sweep(sides=(4, 8, 12), network=TINY), CPU)

    skipped = ("out_of_time", "smaller_size_failed")
    assert record.finished
    assert outcomes(record, "dcc") == ["ok"] * 3
    assert outcomes(record, "global_filter") == ["ok", ("out_of_time", "observed"), skipped]
    assert outcomes(record, "attention") == ["ok", ("out_of_time", "predicted"), skipped]


@linux_only
def test_a_real_allocation_over_the_limit_is_refused_and_the_sweep_goes_on(monkeypatch):
    """The scores would take 50 GiB, and one smaller size is too few to predict that from."""
    network = TINY.model_copy(update={"heads": 8})
    real_run, limits_before = Workload.run, resource.getrlimit(resource.RLIMIT_DATA)
    monkeypatch.setattr(
        Workload, "run", lambda w: real_run(w) if not getattr(w.module, "fused_attn", True) else None
    )
    record = empty_sweep(sides=(4, 200, 210), batch=1, network=network, mixer_forward_time_limit_s=1e12)

    record = next(longer for longer in sweep(record, CPU) if len(longer.points) == 15)

    assert outcomes(record, "attention_naive") == [
        "ok",
        ("out_of_memory", "observed"),
        ("out_of_memory", "smaller_size_failed"),
    ]
    assert outcomes(record, "attention") == ["ok"] * 3
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits_before


@linux_only
def test_the_cap_refuses_what_the_machine_would_grant():
    assert torch.empty(1500 * MIB, dtype=torch.uint8).nbytes == 1500 * MIB
    with capped(100 * MIB), pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(1500 * MIB, dtype=torch.uint8)


def test_a_gpu_that_is_full_is_recorded_and_any_other_error_is_raised(monkeypatch):
    def sweep_raising(error):
        def run(workload):
            raise error

        monkeypatch.setattr(Workload, "run", run)
        return next(sweep(empty_sweep(sides=(4,), network=TINY), CPU))

    for error in (torch.OutOfMemoryError("full"), RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED")):
        assert outcomes(sweep_raising(error), "dcc") == [("out_of_memory", "observed")]
    with pytest.raises(RuntimeError, match="No available kernel"):
        sweep_raising(RuntimeError("No available kernel"))


def test_memory_is_predicted_from_the_last_two_sizes():
    earlier = [
        SweepPoint(
            mixer="dcc", scope="mixer", mode="forward", tokens=n, macs=n, measured=measurement(1, n**2)
        )
        for n in (10, 20)
    ]

    assert foresee(earlier, 40, 40, 1, 1601) is None
    assert foresee(earlier, 40, 40, 1, 1599) == Overrun(limit="out_of_memory", basis="predicted")


@pytest.mark.parametrize(
    ("files", "slurm", "free_mib"),
    [
        ({}, {}, 8000),
        (
            {"job/step/memory.max": "max", "job/memory.max": 900 * MIB, "job/memory.current": 200 * MIB},
            {},
            700,
        ),
        (
            {
                "memory/old/memory.limit_in_bytes": 900 * MIB,
                "memory/old/memory.usage_in_bytes": 800 * MIB,
                "memory/old/memory.stat": f"inactive_file 1\ntotal_inactive_file {500 * MIB}",
            },
            {},
            600,
        ),
        ({}, {"SLURM_MEM_PER_CPU": "250", "SLURM_CPUS_ON_NODE": "2"}, 500),
    ],
)
def test_free_memory_is_the_tightest_limit(tmp_path, monkeypatch, files, slurm, free_mib):
    listed = {
        "proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable:  {8000 * 1024} kB",
        "proc/self/cgroup": "4:memory:/old\n0::/job/step",
        **{f"sys/fs/cgroup/{name}": content for name, content in files.items()},
    }
    for name, content in listed.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    for key in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"):
        monkeypatch.setenv(key, slurm.get(key, "0"))

    assert free_bytes(tmp_path) == free_mib * MIB


def test_without_a_count_time_is_predicted_from_the_smaller_sizes_counts():
    def earlier(macs):
        measured = measurement(1000)
        return [
            SweepPoint(mixer="own", scope="mixer", mode="forward", tokens=n, macs=macs(n), measured=measured)
            for n in (10, 20)
        ]

    late = Overrun(limit="out_of_time", basis="predicted")
    assert [foresee(earlier(lambda n: n**2), 40, None, limit, 9) for limit in (11.9, 12.1)] == [late, None]
    assert [foresee(earlier(lambda n: 0), 40, None, limit, 9) for limit in (5.9, 6.1)] == [late, None]
