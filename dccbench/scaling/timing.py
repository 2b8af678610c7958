"""Measure one workload: warm it up, find its peak memory, then time whole passes.

On a GPU a pass's time is that of its kernels, since at small sizes the clock would show Python's launches.
"""

import statistics
from time import perf_counter

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from dccbench.errors import InputError
from dccbench.records.scaling import Measurement
from dccbench.runtime.memory import MIB
from dccbench.scaling.peak import peak_bytes, silence_profiler
from dccbench.scaling.workload import Workload

MIN_SAMPLES = 3
_MAX_SAMPLES = 1000
# One-off costs are lost in a CPU pass this long, and a second warm-up would be dear.
_LONG_PASS_S = 0.25


def measure(workload: Workload, *, time_limit_s: float, sample_for_s: float) -> Measurement | None:
    """Return None if MIN_SAMPLES passes take longer than the limit. Warming up does not count toward it."""
    started = perf_counter()
    on_gpu = workload.device.type == "cuda"
    peak = peak_bytes(workload.run, workload.device)
    if on_gpu or perf_counter() - started < _LONG_PASS_S:
        # The first pass also compiled kernels, planned FFTs and allocated workspaces.
        peak = peak_bytes(workload.run, workload.device)
        # A GPU's clocks and a CPU's caches take more than one short pass to settle.
        started = perf_counter()
        while perf_counter() - started < sample_for_s / 4:
            _wall_seconds(workload)

    timed_pass = _device_seconds if on_gpu else _wall_seconds
    seconds: list[float] = []
    started = perf_counter()
    while len(seconds) < MIN_SAMPLES:
        seconds.append(timed_pass(workload))
        if sum(seconds) > time_limit_s:
            return None
    while len(seconds) < _MAX_SAMPLES and perf_counter() - started < min(sample_for_s, time_limit_s):
        seconds.append(timed_pass(workload))
    q1, median, q3 = (1000 * value for value in statistics.quantiles(seconds, method="inclusive"))
    return Measurement(
        median_ms=median,
        q1_ms=q1,
        q3_ms=q3,
        samples=len(seconds),
        peak_mib=(workload.resident_bytes + peak) / MIB,
        clock="device" if on_gpu else "wall",
        input_precision="fp32",
    )


def _wall_seconds(workload: Workload) -> float:
    started = perf_counter()
    workload.run()
    if workload.device.type == "cuda":
        torch.cuda.synchronize(workload.device)
    return perf_counter() - started


def _device_seconds(workload: Workload) -> float:
    silence_profiler()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiled:
        _wall_seconds(workload)
    kernels = [event for event in profiled.events() if event.device_type == DeviceType.CUDA]
    if not kernels:
        raise InputError(
            "PyTorch's profiler saw no work on the GPU, so it cannot be timed. "
            "Stop any other profiler, and check that the driver suits this build of torch."
        )
    return float(sum(kernel.time_range.elapsed_us() for kernel in kernels)) / 1e6
