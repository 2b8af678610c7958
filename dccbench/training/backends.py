"""Training's back ends. Triton is used where `doctor` found it right and faster, for a whole study alike."""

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
from dccbench.records.doctor import Machine, StudyBackends, TritonCase, Verdict
from dccbench.records.folder import LOCK, read_run
from dccbench.records.formats import Progress
from dccbench.records.provenance import source_sha256
from dccbench.records.study import STUDIES
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.spec.budget import Precision
from dccbench.training.task import Task

log = logging.getLogger(__name__)


def this_machine(device: torch.device) -> Machine:
    return Machine(
        device="cuda" if device.type == "cuda" else "cpu",
        name=hardware.describe_hardware(Ranks(device)).name,
        libraries={"torch": str(torch.__version__)} | hardware.gpu_libraries(device),
        kernels_sha256=source_sha256("kernels"),
    )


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


def follow_the_study(task: Task, model: nn.Module, precision: Precision, ranks: Ranks) -> list[FourierFilter]:
    """Return the layers that it puts on Triton."""
    can_choose = ranks.is_first and not triton_obstacle(ranks.device)
    own = {TritonCase(precision=precision, grid=layer.grid) for layer in open_filters(model)}
    cases = _cases(task, own, Verdict.of(this_machine(ranks.device))) if can_choose else ()
    return use_triton(model, precision, ranks.from_first(cases))


def _cases(task: Task, own: set[TritonCase], verdict: Verdict) -> tuple[TritonCase, ...]:
    chosen = own.intersection(_settle(task, verdict.use_triton))
    wrong = chosen & {trial.case for trial in verdict.triton if not trial.right}
    if wrong:
        log.warning("This study began with Triton, but `dccbench doctor` found it wrong here. Not using it.")
    if chosen - wrong - set(verdict.use_triton):
        log.warning(
            "This study began with Triton and keeps to it, but `dccbench doctor` has not found it right "
            "and faster on this machine. Run that here, or set DCCBENCH_BACKEND."
        )
    return tuple(chosen - wrong)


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
            return run.result is not None or (folder / Progress.FILE_NAME).exists()
    return False
