"""Settle what was left to the machine, build a run's parts, and restore them from any checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from dccbench.data.batches import HeldOutBatches, Preprocessing, TrainingBatches
from dccbench.data.dataset import Dataset
from dccbench.data.draws import rank_positions
from dccbench.data.fingerprint import BatchFingerprint
from dccbench.errors import InputError
from dccbench.kernels.choice import FourierFilter
from dccbench.kernels.linear import use_onednn
from dccbench.models.registry import build_model
from dccbench.models.weights import load_checkpoint
from dccbench.records.doctor import StepPath, TritonCase
from dccbench.records.folder import file_sha256
from dccbench.runtime import hardware
from dccbench.runtime.memory import keep_freed_memory
from dccbench.runtime.ranks import Ranks
from dccbench.runtime.state import seed_everything
from dccbench.spec.budget import Budget, Precision
from dccbench.spec.options import Options
from dccbench.spec.run import RunSpec
from dccbench.training.backends import cases_of_the_study, triton_cases, use_axes, use_triton
from dccbench.training.behaviour import keep_behaviour
from dccbench.training.checkpoints import newest_whole_checkpoint
from dccbench.training.fast_paths import checked_verdict
from dccbench.training.history import History
from dccbench.training.launches import Launches
from dccbench.training.loop import Training
from dccbench.training.monitor import Listener, Monitor
from dccbench.training.step import FastPath, Stepper, cpu_micro_batch
from dccbench.training.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choices:
    """A task's options, with nothing left open."""

    precision: Precision
    workers: int
    micro_batch: int
    compiled: FastPath
    cuda_graph: FastPath


@contextmanager
def set_up(task: Task, dataset: Dataset, ranks: Ranks, listener: Listener) -> Iterator[Training]:
    spec, device = task.spec, ranks.device
    monitor = Monitor(task, listener if ranks.is_first else None)
    checkpoint = ranks.from_first(newest_whole_checkpoint(task.folder) if ranks.is_first else None)
    # The thread count changes the order of sums, so it is set before anything is computed, and recorded.
    torch.set_num_threads(task.options.threads or (1 if device.type == "cuda" else hardware.own_cores()))
    if device.type == "cpu":
        keep_freed_memory()
    if ranks.is_first:
        keep_behaviour(task, resumes=checkpoint is not None)
    model = starting_model(spec)
    if task.init_weights and not checkpoint:
        _check_unchanged(spec, task.init_weights)
        load_checkpoint(model, spec.model, task.init_weights, is_compared=isinstance(spec.init, RunSpec))
    # A resumed run keeps its precision, whatever the new machine would have chosen.
    precision = checkpoint.header.precision if checkpoint else spec.budget.precision
    chosen = choose(task.options, spec.budget, model, precision, ranks)
    chosen, on_triton = _keep_to_the_verdict(task, chosen, model, ranks)
    positions = rank_positions(spec.budget.batch_size, ranks.rank, ranks.count)
    fingerprint = BatchFingerprint(spec.data.fingerprint, positions, spec.budget.image_size, ranks)
    stepper = Stepper(
        model.to(device).train(),
        spec.budget,
        chosen.precision,
        ranks,
        micro_batch=chosen.micro_batch,
        compiled=chosen.compiled,
        cuda_graph=chosen.cuda_graph,
        on_triton_by_default=on_triton,
        on_step=fingerprint.add_pixels,
    )
    training = Training(
        task,
        ranks,
        TrainingBatches(
            dataset.train, len(spec.data.classes), spec.input_budget, spec.seed, device, chosen.workers
        ),
        HeldOutBatches(dataset.held_out, Preprocessing.of(spec.input_budget), device, chosen.workers),
        stepper,
        fingerprint,
        History(spec, device, task.options.eval_every),
        monitor,
        Launches(task, ranks, stepper, chosen.workers),
    )
    if checkpoint:
        checkpoint.restore(training.parts)
        log.info("  resuming from step %d", training.history.step)
    training.launches.begin_at(training.history.step)
    with closing(monitor), hardware.gpu_arithmetic(chosen.precision, device):
        monitor.begin(training.history)
        yield training


def choose(options: Options, budget: Budget, model: nn.Module, precision: str, ranks: Ranks) -> Choices:
    """This also puts the model's mixers on their faster path, which decides how many images fit."""
    device = ranks.device
    on_gpu = device.type == "cuda"
    settled = hardware.choose_precision(
        ranks.from_first(hardware.choose_precision(precision, device)), device
    )
    if hardware.uses_cpu_bf16_units(settled, device):
        unfuse_attention(model)
        use_axes(model)
    if hardware.uses_onednn_linear(settled, device):
        use_onednn(model)
    share = len(rank_positions(budget.batch_size, ranks.rank, ranks.count))
    fitting = options.micro_batch or (share if on_gpu else cpu_micro_batch(model, budget.image_size))
    workers = hardware.default_workers(device, options.runs_at_once)
    return Choices(
        precision=settled,
        workers=workers if options.workers is None else options.workers,
        micro_batch=min(fitting, share),
        compiled=_fast_path(options.compile, on_gpu),
        cuda_graph=_fast_path(options.cuda_graph, on_gpu),
    )


def _keep_to_the_verdict(
    task: Task, chosen: Choices, model: nn.Module, ranks: Ranks
) -> tuple[Choices, list[FourierFilter]]:
    """Return the choices less any path that is wrong here, and the layers that now use Triton."""
    precision = chosen.precision
    wanted: dict[StepPath, FastPath] = {"torch.compile": chosen.compiled, "CUDA graph": chosen.cuda_graph}
    own, on_triton = triton_cases(model, precision, ranks.device), set[TritonCase]()
    paths = [path for path, is_wanted in wanted.items() if is_wanted]
    if not (own or paths):
        return chosen, []
    verdict = None
    if ranks.is_first:
        verdict = checked_verdict(ranks.device, precision, paths, own)
        on_triton = cases_of_the_study(task, own, verdict)
    verdict, on_triton = ranks.from_first((verdict, on_triton))
    assert verdict
    wrong = verdict.wrong_paths(precision)
    forced = {
        layer.grid
        for layer in model.modules()
        if isinstance(layer, FourierFilter) and layer.requested == "triton"
    }
    refused = [
        str(each)
        for each in verdict.triton
        if not each.right and each.case in own and each.case.grid in forced
    ]
    for name in (*refused, *(path for path in wrong if wanted[path] is True)):
        raise InputError(f"{name} gave wrong values here, as `dccbench doctor` shows. Do not ask for it.")
    kept = replace(
        chosen,
        compiled="torch.compile" not in wrong and chosen.compiled,
        cuda_graph="CUDA graph" not in wrong and chosen.cuda_graph,
    )
    return kept, use_triton(model, precision, on_triton)


def unfuse_attention(model: nn.Module) -> None:
    """timm's attention layers have this switch, and so has ours."""
    for module in model.modules():
        if "fused_attn" in vars(module):
            vars(module)["fused_attn"] = False


def _fast_path(asked: bool | None, by_default: bool) -> FastPath:
    return "if it works" if asked is None and by_default else bool(asked)


def _check_unchanged(spec: RunSpec, weights: Path) -> None:
    """A run may start days after it was planned, and on another machine."""
    if not weights.is_file():
        fix = (
            "Finish the run that makes it"
            if isinstance(spec.init, RunSpec)
            else "Put it where jobs can read it"
        )
        raise InputError(f"{weights} does not exist. {fix}, then launch again.")
    if spec.init and not isinstance(spec.init, RunSpec) and file_sha256(weights) != spec.init.sha256:
        raise InputError(f"{weights} has changed since this run was planned. Launch again.")


def starting_model(spec: RunSpec) -> nn.Module:
    """Build the run's model on the CPU, so that its first weights are the same on every device and rank."""
    seed_everything(spec.seed, 0, 0)
    return build_model(
        spec.model,
        num_classes=len(spec.data.classes),
        img_size=spec.budget.image_size,
        drop_path_rate=spec.budget.drop_path,
    )
