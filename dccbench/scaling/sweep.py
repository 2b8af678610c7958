"""Go through every point of a sweep. One that overruns a limit is recorded, and the sweep goes on."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product

import torch

from dccbench.records.scaling import (
    MIXERS,
    MODES,
    SCOPES,
    Measurement,
    Mixer,
    Mode,
    Overrun,
    Point,
    Scaling,
    Scope,
    Settings,
)
from dccbench.runtime.memory import MIB, capped, is_out_of_memory, keep_freed_memory
from dccbench.scaling.timing import MIN_SAMPLES, measure
from dccbench.scaling.workload import Workload, count_macs

_SAMPLE_FOR_S, _QUICK_SAMPLE_FOR_S = 0.4, 0.1
# The limit is on tensors. Python, thread stacks and the libraries' own buffers need room beside them.
_SPARE_MIB, _SPARE_MIB_A_THREAD = 256, 32


def sweep(record: Scaling, device: torch.device) -> Iterator[Scaling]:
    """Measure the points that the record lacks, and yield it after each."""
    if device.type == "cpu":
        keep_freed_memory()
        # Starts the thread pool before memory is capped: OpenMP aborts if it cannot make a thread.
        torch.ones(2**20).sum()
    # The mixers take turns at each size, so that a change in the machine's load falls on them alike.
    for scope, mode, side in product(SCOPES, MODES, record.settings.sides):
        for mixer in MIXERS[scope]:
            earlier = record.series(mixer, scope, mode)
            if all(point.tokens != side**2 for point in earlier):
                point = _point(mixer, scope, mode, side, earlier, record.settings, device)
                record = record.model_copy(update={"points": (*record.points, point)})
                yield record


def _point(
    mixer: Mixer,
    scope: Scope,
    mode: Mode,
    side: int,
    earlier: Sequence[Point],
    settings: Settings,
    device: torch.device,
) -> Point:
    macs = count_macs(mixer, scope, side, settings.network)
    time_limit_s, memory_limit_mib = (
        settings.time_limit_for(scope, mode),
        settings.memory_limit_mib or math.inf,
    )

    def point(
        backend: str = "", measured: Measurement | None = None, overrun: Overrun | None = None
    ) -> Point:
        return Point(
            mixer=mixer,
            scope=scope,
            mode=mode,
            tokens=side**2,
            macs=macs,
            backend=backend,
            measured=measured,
            overrun=overrun,
        )

    if foreseen := foresee(earlier, side**2, macs, time_limit_s, memory_limit_mib):
        return point(overrun=foreseen)
    if device.type == "cuda":
        # Blocks and FFT plans left by the last point would count against this one.
        torch.backends.cuda.cufft_plan_cache.clear()
        torch.cuda.empty_cache()
    try:
        with _memory_guard(settings):
            workload = Workload.build(mixer, scope, mode, side, settings, device)
            sample_for_s = _QUICK_SAMPLE_FOR_S if settings.quick else _SAMPLE_FOR_S
            measured = measure(workload, time_limit_s=time_limit_s, sample_for_s=sample_for_s)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return point(overrun=Overrun(limit="out_of_memory", basis="observed"))
    if measured is None:
        return point(overrun=Overrun(limit="out_of_time", basis="observed"))
    if measured.peak_mib > memory_limit_mib:
        return point(overrun=Overrun(limit="out_of_memory", basis="observed"))
    return point(workload.backend, measured)


def foresee(
    earlier: Sequence[Point], tokens: int, macs: int, time_limit_s: float, memory_limit_mib: float
) -> Overrun | None:
    """Return why the next size of a curve is not worth starting. A pass cannot be interrupted."""
    if not earlier:
        return None
    last = earlier[-1]
    if last.overrun:
        return Overrun(limit=last.overrun.limit, basis="smaller_size_failed")
    assert last.measured
    if len(earlier) > 1 and (before := earlier[-2]).measured:
        exponent = math.log(last.measured.peak_mib / before.measured.peak_mib, last.tokens / before.tokens)
        if last.measured.peak_mib * (tokens / last.tokens) ** exponent > memory_limit_mib:
            return Overrun(limit="out_of_memory", basis="predicted")
    if MIN_SAMPLES * last.measured.median_ms / 1000 * macs / last.macs > time_limit_s:
        return Overrun(limit="out_of_time", basis="predicted")
    return None


def _memory_guard(settings: Settings) -> AbstractContextManager[None]:
    if settings.memory_limit_mib is None:
        return nullcontext()
    return capped(
        MIB * (settings.memory_limit_mib + _SPARE_MIB + _SPARE_MIB_A_THREAD * torch.get_num_threads())
    )
