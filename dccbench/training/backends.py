"""Training's back ends. Triton is used where it was found right and faster, for a whole study alike."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from dccbench.errors import InputError
from dccbench.kernels import fused
from dccbench.kernels.choice import MEASURED, FourierFilter
from dccbench.records import lock
from dccbench.records.doctor import GpuVerdict, StudyBackends, TritonCase
from dccbench.records.folder import LOCK, read_run
from dccbench.records.formats import Progress
from dccbench.spec.budget import Precision
from dccbench.spec.presets import STUDIES
from dccbench.training.task import Task

log = logging.getLogger(__name__)


def triton_obstacle(device: torch.device) -> str | None:
    """Say why the kernels can serve no grid at all here."""
    return fused.obstacle(device, torch.float32, (1, 1))


def open_filters(model: nn.Module) -> list[FourierFilter]:
    """Return those whose back end neither `backend=` nor the environment has set."""
    return [each for each in model.modules() if isinstance(each, FourierFilter) and each.requested == "auto"]


def use_axes(model: nn.Module) -> None:
    """A CPU's fastest in bf16 too. It is not the layers' default there, as it has no second derivative."""
    for layer in open_filters(model):
        if max(layer.grid) <= MEASURED["cpu", torch.float32]["axes"]:
            layer.use("axes")


def use_triton(model: nn.Module, precision: Precision, cases: Collection[TritonCase]) -> list[FourierFilter]:
    """Return the layers that now use it."""
    layers = [
        each for each in open_filters(model) if TritonCase(precision=precision, grid=each.grid) in cases
    ]
    for layer in layers:
        layer.use("triton")
    return layers


def triton_cases(model: nn.Module, precision: Precision, device: torch.device) -> set[TritonCase]:
    """Return what the model's layers would ask of the kernels, where those could serve."""
    return {
        TritonCase(precision=precision, grid=layer.grid)
        for layer in model.modules()
        if isinstance(layer, FourierFilter)
        and layer.requested in ("auto", "triton")
        and not fused.obstacle(device, torch.float32, layer.grid)
    }


def cases_of_the_study(task: Task, own: set[TritonCase], verdict: GpuVerdict) -> set[TritonCase]:
    """Return those of a run's cases that use Triton, which is so for all of a study's runs or for none."""
    chosen = own.intersection(_settle(task, verdict.use_triton)) if own else set()
    right = {trial.case for trial in verdict.triton if trial.right}
    if chosen - right:
        log.warning("This study began with Triton, which has not been found right here. Not using it.")
    return chosen & right


def _settle(task: Task, found: tuple[TritonCase, ...]) -> tuple[TritonCase, ...]:
    out = task.folder.parents[1]
    folder = out / STUDIES / (task.study or task.spec.budget_id)
    folder.mkdir(parents=True, exist_ok=True)
    with lock.hold(folder / LOCK, wait=True):
        if not (chosen := StudyBackends.read(folder)):
            # Runs that began with no such file, under an older release or on a CPU, had the defaults.
            has_begun = found and any(_has_begun(run, task.spec.budget_id) for run in out.glob("runs/*/"))
            chosen = StudyBackends(triton=() if has_begun else found)
            chosen.write(folder)
    return chosen.triton


def _has_begun(folder: Path, budget_id: str) -> bool:
    with suppress(InputError):  # another run's damaged record should not cost this one
        if (run := read_run(folder)) and run.spec.budget_id == budget_id:
            # A model with no Fourier filter makes no choice. The first release recorded no back ends.
            if not run.result:
                return run.spec.model.may_have_fourier_mixer and (folder / Progress.FILE_NAME).exists()
            return run.result.format_version == 1 or any(launch.backends for launch in run.result.launches)
    return False
