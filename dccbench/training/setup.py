"""Settle what was left to the machine, build a run's parts, and restore them from any checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from dccbench.data.batches import HeldOutBatches, Preprocessing, TrainingBatches
from dccbench.data.dataset import Dataset
from dccbench.data.draws import rank_positions
from dccbench.data.fingerprint import BatchFingerprint
from dccbench.errors import InputError
from dccbench.kernels.linear import use_onednn
from dccbench.models.registry import build_model
from dccbench.models.weights import load_checkpoint
from dccbench.records.folder import file_sha256
from dccbench.runtime import hardware
from dccbench.runtime.memory import keep_freed_memory
from dccbench.runtime.ranks import Ranks
from dccbench.runtime.state import seed_everything
from dccbench.spec.budget import Budget, Precision
from dccbench.spec.options import Options
from dccbench.spec.run import RunSpec
from dccbench.training.backends import follow_the_study, use_axes
from dccbench.training.behaviour import keep_behaviour
from dccbench.training.checkpoints import newest_whole_checkpoint
from dccbench.training.history import History
from dccbench.training.launches import Launches
from dccbench.training.loop import Training
from dccbench.training.monitor import Listener, Monitor
from dccbench.training.step import FastPath, Stepper, cpu_micro_batch
from dccbench.training.task import Task

# Small images make short kernels, which a GPU finishes before Python has launched the next.
CUDA_GRAPH_UP_TO_SIZE = 64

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
        load_checkpoint(model, spec.model, task.init_weights)
    # A resumed run keeps its precision, whatever the new machine would have chosen.
    precision = checkpoint.header.precision if checkpoint else spec.budget.precision
    chosen = choose(task.options, spec.budget, model, precision, ranks)
    on_triton = follow_the_study(task, model, chosen.precision, ranks)
    stepper = Stepper(
        model.to(device).train(),
        spec.budget,
        chosen.precision,
        ranks,
        micro_batch=chosen.micro_batch,
        compiled=chosen.compiled,
        cuda_graph=chosen.cuda_graph,
        on_triton_by_default=on_triton,
    )
    positions = rank_positions(spec.budget.batch_size, ranks.rank, ranks.count)
    training = Training(
        task,
        ranks,
        TrainingBatches(
            dataset.train, len(spec.data.classes), spec.input_budget, spec.seed, device, chosen.workers
        ),
        HeldOutBatches(dataset.held_out, Preprocessing.of(spec.input_budget), device, chosen.workers),
        stepper,
        BatchFingerprint(spec.data.fingerprint, positions, spec.budget.image_size, ranks),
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
        cuda_graph=_fast_path(options.cuda_graph, on_gpu and budget.image_size <= CUDA_GRAPH_UP_TO_SIZE),
    )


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
