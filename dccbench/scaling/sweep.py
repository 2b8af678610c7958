"""Go through every point of a sweep. One that overruns a limit is recorded, and the sweep goes on."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from dccbench.errors import InputError, one_line
from dccbench.models.custom.builder import naming_the_line
from dccbench.records.formats import Cost
from dccbench.records.scaling import PAPER_MIXERS, Overrun, Place, Scaling, Settings, SweepPoint
from dccbench.runtime.memory import MIB, capped, is_out_of_memory, keep_freed_memory
from dccbench.scaling.timing import MIN_SAMPLES, measure
from dccbench.scaling.workload import Workload, count_unrun
from dccbench.spec.model import ModelSpec

_SAMPLE_FOR_S, _QUICK_SAMPLE_FOR_S = 0.4, 0.1
# The limit is on tensors. Python, thread stacks and the libraries' own buffers need room beside them.
_SPARE_MIB, _SPARE_MIB_A_THREAD = 256, 32
# One death may be a kill from outside.
_DEATHS_OF_A_CRASH = 2
# A mixer is tried on this many of the sizes. Some, such as one with 4×4 windows, cannot take the first.
_TRIED_SIZES = 3


def prepare(device: torch.device) -> None:
    if device.type == "cpu":
        keep_freed_memory()
        # Starts the thread pool before memory is capped: OpenMP aborts if it cannot make a thread.
        torch.ones(2**20).sum()


def try_mixer(model: ModelSpec, settings: Settings, device: torch.device) -> None:
    """Refuse, before anything is timed, a mixer that fails at each of the smallest sizes."""
    errors = []
    for side in settings.sides[:_TRIED_SIZES]:
        try:
            with naming_the_line(model.user_code), _memory_guard(settings):
                return Workload.build(model, "mixer", "forward", side, settings, device).run()
        except Exception as error:
            if is_out_of_memory(error):
                return None
            errors.append(one_line(error).removeprefix(f"model {model.name}: "))
    side = settings.sides[0]
    raise InputError(
        f"model {model.name} fails on {side}×{side} tokens at the sweep's width, {settings.network.width}: "
        f"{errors[0]}"
    )


def sweep(record: Scaling, device: torch.device, save: Callable[[Scaling], None]) -> Iterator[Scaling]:
    """Measure the points that the record lacks, and save and yield it after each."""
    for place in record.missing():
        save(record.model_copy(update={"underway": (*record.underway, place)}))
        try:
            point = _point(record, place, device)
            record = record.model_copy(update={"points": (*record.points, point), "underway": ()})
        finally:
            save(record)
        yield record


def _point(record: Scaling, place: Place, device: torch.device) -> SweepPoint:
    mixer, scope, mode, tokens = place
    model, settings, side = record.subject(mixer).model, record.settings, math.isqrt(tokens)
    time_limit_s = settings.time_limit_for(scope, mode)
    memory_limit_mib = settings.memory_limit_mib or math.inf
    forward = next(
        (point for point in record.series(mixer, scope, "forward") if point.tokens == tokens), None
    )
    cost: Cost | SweepPoint | None = forward or count_unrun(model, scope, side, settings.network)

    def point(**outcome: Any) -> SweepPoint:
        counted = (
            cost.model_dump(include={*Cost.model_fields} & {*SweepPoint.model_fields})
            if cost
            else {"macs": None}
        )
        return SweepPoint(mixer=mixer, scope=scope, mode=mode, tokens=tokens, **counted, **outcome)

    if record.underway.count(place) >= _DEATHS_OF_A_CRASH:
        return point(overrun=Overrun(limit="crashed", basis="observed"))
    earlier = record.series(mixer, scope, mode)
    if foreseen := foresee(earlier, tokens, cost.macs if cost else None, time_limit_s, memory_limit_mib):
        return point(overrun=foreseen)
    if device.type == "cuda":
        # After a kernel's fault every later call fails. That must stop the launch, not mark this mixer.
        torch.cuda.synchronize(device)
        # Blocks and FFT plans left by the last point would count against this one.
        torch.backends.cuda.cufft_plan_cache.clear()
        torch.cuda.empty_cache()
    try:
        with naming_the_line(model.user_code), _memory_guard(settings):
            workload = Workload.build(model, scope, mode, side, settings, device)
            cost = cost or workload.count()
            sample_for_s = _QUICK_SAMPLE_FOR_S if settings.quick else _SAMPLE_FOR_S
            measured = measure(workload, time_limit_s=time_limit_s, sample_for_s=sample_for_s)
    except Exception as error:
        if is_out_of_memory(error):
            return point(overrun=Overrun(limit="out_of_memory", basis="observed"))
        if mixer in PAPER_MIXERS:
            raise
        return point(overrun=Overrun(limit="failed", basis="observed", reason=one_line(error)))
    if measured is None:
        return point(overrun=Overrun(limit="out_of_time", basis="observed"))
    if measured.peak_mib > memory_limit_mib:
        return point(overrun=Overrun(limit="out_of_memory", basis="observed"))
    return point(backend=workload.backend, measured=measured)


def foresee(
    earlier: Sequence[SweepPoint], tokens: int, macs: int | None, time_limit_s: float, memory_limit_mib: float
) -> Overrun | None:
    """Return why the next size of a curve is not worth starting. A pass cannot be interrupted."""
    # An error at one size, such as a window that does not divide it, says nothing of the next.
    earlier = [point for point in earlier if not (point.overrun and point.overrun.limit == "failed")]
    if not earlier:
        return None
    last = earlier[-1]
    if last.overrun:
        return Overrun(limit=last.overrun.limit, basis="smaller_size_failed")
    assert last.measured
    growth = tokens / last.tokens
    if len(earlier) > 1 and (before := earlier[-2]).measured:
        exponent = math.log(last.measured.peak_mib / before.measured.peak_mib, last.tokens / before.tokens)
        if last.measured.peak_mib * growth**exponent > memory_limit_mib:
            return Overrun(limit="out_of_memory", basis="predicted")
        if macs is None and last.macs and before.macs:
            macs = round(last.macs * growth ** math.log(last.macs / before.macs, last.tokens / before.tokens))
    work_growth = macs / last.macs if macs and last.macs else growth
    if MIN_SAMPLES * last.measured.median_ms / 1000 * work_growth > time_limit_s:
        return Overrun(limit="out_of_time", basis="predicted")
    return None


def _memory_guard(settings: Settings) -> AbstractContextManager[None]:
    if settings.memory_limit_mib is None:
        return nullcontext()
    return capped(
        MIB * (settings.memory_limit_mib + _SPARE_MIB + _SPARE_MIB_A_THREAD * torch.get_num_threads())
    )
