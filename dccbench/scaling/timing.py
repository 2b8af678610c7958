"""Measure one workload: warm it up, find its peak memory, then time whole passes."""

import statistics
from time import perf_counter

import torch

from dccbench.records.scaling import Measurement
from dccbench.runtime.memory import MIB
from dccbench.scaling.peak import peak_bytes
from dccbench.scaling.workload import Workload

MIN_SAMPLES = 3
_MAX_SAMPLES = 1000
# One-off costs are lost in a CPU pass this long, and a second warm-up would be dear.
_LONG_PASS_S = 0.25


def measure(workload: Workload, *, time_limit_s: float, sample_for_s: float) -> Measurement | None:
    """Return None if MIN_SAMPLES passes take longer than the limit. Warming up does not count toward it."""
    started = perf_counter()
    peak = peak_bytes(workload.run, workload.device)
    if workload.device.type == "cuda" or perf_counter() - started < _LONG_PASS_S:
        # The first pass also compiled kernels, planned FFTs and allocated workspaces.
        peak = peak_bytes(workload.run, workload.device)
        # A GPU's clocks and a CPU's caches take more than one short pass to settle.
        started = perf_counter()
        while perf_counter() - started < sample_for_s / 4:
            _timed_pass(workload)

    seconds: list[float] = []
    while len(seconds) < MIN_SAMPLES:
        seconds.append(_timed_pass(workload))
        if sum(seconds) > time_limit_s:
            return None
    while len(seconds) < _MAX_SAMPLES and sum(seconds) < min(sample_for_s, time_limit_s):
        seconds.append(_timed_pass(workload))
    q1, median, q3 = (1000 * value for value in statistics.quantiles(seconds, method="inclusive"))
    peak_mib = (workload.resident_bytes + peak) / MIB
    return Measurement(median_ms=median, q1_ms=q1, q3_ms=q3, samples=len(seconds), peak_mib=peak_mib)


def _timed_pass(workload: Workload) -> float:
    _synchronise(workload.device)
    started = perf_counter()
    workload.run()
    _synchronise(workload.device)
    return perf_counter() - started


def _synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
