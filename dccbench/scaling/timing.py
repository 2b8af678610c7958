"""Measure one workload: warm it up, find its peak memory, then time whole passes.

On a GPU a pass is replayed as a CUDA graph, since at small sizes the clock would show Python's launches.
"""

import statistics
from functools import partial
from time import perf_counter

import torch

from dccbench.records.scaling import Measurement
from dccbench.runtime.memory import MIB
from dccbench.scaling.peak import peak_bytes
from dccbench.scaling.workload import Workload
from dccbench.training.graph import CaptureError, capture, run_on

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

    graph = _captured(workload) if on_gpu else None
    timed_pass = partial(_replay_seconds, graph) if graph else partial(_wall_seconds, workload)
    seconds: list[float] = []
    started = perf_counter()
    while len(seconds) < MIN_SAMPLES:
        seconds.append(timed_pass())
        if sum(seconds) > time_limit_s:
            return None
    while len(seconds) < _MAX_SAMPLES and perf_counter() - started < min(sample_for_s, time_limit_s):
        seconds.append(timed_pass())
    q1, median, q3 = (1000 * value for value in statistics.quantiles(seconds, method="inclusive"))
    return Measurement(
        median_ms=median,
        q1_ms=q1,
        q3_ms=q3,
        samples=len(seconds),
        peak_mib=(workload.resident_bytes + peak) / MIB,
        clock="device" if graph else "wall",
        input_precision="fp32",
    )


def _wall_seconds(workload: Workload) -> float:
    started = perf_counter()
    workload.run()
    if workload.device.type == "cuda":
        torch.cuda.synchronize(workload.device)
    return perf_counter() - started


def _captured(workload: Workload) -> torch.cuda.CUDAGraph | None:
    """None for a pass that waits for the GPU, or whose graph does not fit. The wall clock then times it."""
    stream = torch.cuda.Stream()
    run_on(stream, workload.run)
    try:
        graph, _ = capture(workload.run, stream)
    except CaptureError:
        return None
    graph.replay()  # the first one also uploads the graph
    return graph


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
