"""Run a scaling sweep on this machine, whether it is the user's own or a job's node."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from dccbench.records.provenance import library_versions
from dccbench.records.scaling import Scaling
from dccbench.runtime.hardware import (
    choose_device,
    choose_precision,
    describe_hardware,
    gpu_libraries,
    own_cores,
)
from dccbench.runtime.ranks import Ranks
from dccbench.scaling.request import SweepRequest
from dccbench.scaling.store import sole_sweep, start_or_resume
from dccbench.scaling.sweep import prepare, sweep, try_mixer
from dccbench.spec.budget import Precision

log = logging.getLogger(__name__)


def launch_sweep(
    request: SweepRequest,
    describe: Callable[[Scaling], str],
    draw: Callable[[Scaling, Path], None],
    should_stop: Callable[[], bool] = lambda: False,
) -> Scaling:
    """Measure until the sweep ends or is told to stop, then have the caller `draw` its record."""
    device_type = choose_device(request.device)
    device = torch.device(device_type)
    torch.set_num_threads(request.threads or min(torch.get_num_threads(), own_cores()))
    settings = request.settings(device_type, _precision(request, device))
    prepare(device)
    for model in request.models:
        try_mixer(model, settings, device)
    record = Scaling(
        command=request.command,
        code=request.code,
        libraries=library_versions() | gpu_libraries(device),
        hardware=describe_hardware(Ranks(device)),
        settings=settings,
        subjects=request.subjects(settings.network),
    )
    with sole_sweep(request.out):
        record = start_or_resume(record, request.out, same_memory_limit=bool(request.memory_limit_mib))
        try:
            for longer in sweep(record, device, lambda each: each.write(request.out)):
                record = longer
                log.info("[%d/%d] %s", len(record.points), record.planned, describe(record))
                if should_stop():
                    break
        finally:
            # Even after an error, or an earlier sweep's tables would sit beside this one's record.
            draw(record, request.out)
    return record


def _precision(request: SweepRequest, device: torch.device) -> Precision:
    """The rival is timed at its best, which on a CPU is in fp32."""
    return choose_precision(request.precision or ("fp32" if device.type == "cpu" else "auto"), device)
