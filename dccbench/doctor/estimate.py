"""Read the data, time a few steps of each model, and work out what a suite will take."""

import math
from collections.abc import Callable, Collection
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from dccbench.data.batches import TrainingBatches
from dccbench.data.dataset import open_dataset
from dccbench.doctor.isolation import CheckError
from dccbench.kernels import fused
from dccbench.models.registry import build_model
from dccbench.records.doctor import Estimate, ModelEstimate, TritonCase
from dccbench.runtime import hardware
from dccbench.runtime.memory import MIB, keep_freed_memory
from dccbench.runtime.ranks import Ranks
from dccbench.spec.budget import Budget
from dccbench.spec.files import digest
from dccbench.spec.options import DeviceType, Options
from dccbench.spec.presets import locate
from dccbench.spec.request import DoctorRequest
from dccbench.spec.run import DataSpec
from dccbench.spec.suite import Suite
from dccbench.study.expand import PlannedArm, expand
from dccbench.study.match import matched
from dccbench.study.plan import plan
from dccbench.study.stages import arm_text
from dccbench.training.backends import open_filters, use_triton
from dccbench.training.checkpoints import KEPT
from dccbench.training.graph import WARM_UP_STEPS
from dccbench.training.setup import choose
from dccbench.training.step import Stepper
from dccbench.training.twins import clock

SAMPLED_IMAGES = 64
PLENTY_OF_IMAGES = 10**7
TIMED_S = 1.5
MOST_TIMED_CALLS = 30
# A CPU's whole batch can take minutes, so it is timed on as many images as take about this long.
CPU_STEP_S = 0.7


class DataFacts(NamedTuple):
    name: str
    classes: int
    train_images: int | None
    # Through the loader and augmentation, for one rank. None without the data, or without a suite.
    images_per_second: float | None = None
    # Whether a search needs no slice of the training split.
    has_validation: bool = False


class Timed(NamedTuple):
    arm: PlannedArm
    images_per_second: float
    weight_bytes: int


_CIFAR = DataFacts("CIFAR-100", 100, 50_000)
_MEANT_FOR = {
    **dict.fromkeys(("imagenet", "imagenet-deit"), DataFacts("ImageNet-1k", 1000, 1_281_167)),
    **dict.fromkeys(("cifar100", "cifar100-finetune", "cifar100-transfer"), _CIFAR),
    **dict.fromkeys(("cifar100-tuned", "ablation", "ablation-nano", "ablation-tuned", "mixers-nano"), _CIFAR),
    **dict.fromkeys(("cifar100-short", "cifar100-deit", "gate-nano"), _CIFAR),
}


def assumed_data(suite: Suite) -> DataFacts:
    is_bundled = suite.name in _MEANT_FOR and suite.path == locate("suite", suite.name)
    return _MEANT_FOR[suite.name] if is_bundled else DataFacts("", 1000, None)


def check_data(location: str, suite: Suite | None, device: torch.device) -> DataFacts:
    dataset = open_dataset(location)
    for split in (dataset.train, dataset.held_out):
        for index in range(0, len(split), math.ceil(len(split) / SAMPLED_IMAGES)):
            split.image(index)
    facts = DataFacts(dataset.spec.name, len(dataset.spec.classes), len(dataset.train))
    facts = facts._replace(has_validation=bool(dataset.source and dataset.source.has_spare_test))
    if not suite:
        return facts
    if (batch_size := suite.budget.batch_size) > len(dataset.train):
        raise CheckError(
            f"batch_size is {batch_size}, but {facts.name} has {len(dataset.train)} training images",
            f"Run with --set batch_size={len(dataset.train)} or less.",
        )
    images = batch_size if device.type == "cuda" else min(batch_size, SAMPLED_IMAGES)
    workers = hardware.default_workers(device)
    batches = TrainingBatches(dataset.train, facts.classes, suite.budget, 0, device, workers)
    with closing(batches.at_steps(range(1 + MOST_TIMED_CALLS), np.arange(images))) as served:
        next(served)
        return facts._replace(images_per_second=images / _seconds_a_call(lambda: next(served), device))


def check_suite(request: DoctorRequest, data: DataFacts, device: DeviceType) -> str:
    """Plan it as `run` does. Data that was not given, or cannot be read, is taken to be large enough."""
    assert request.suite
    suite, assumed = request.suite, None
    if not data.images_per_second:
        classes, images = tuple(map(str, range(data.classes))), data.train_images or PLENTY_OF_IMAGES
        assumed = DataSpec(
            name=data.name, layout="", classes=classes, train_images=images, held_out_images=0, fingerprint=""
        )
    options, ranks = Options(device=device), request.job_ranks or 1
    stages = plan(suite, request.out, options, ranks=ranks, command=(), assumed=assumed).stages
    if request.job_ranks is None:
        stages.check_weights_exist()
    if crashed := [task.spec.model.name for task in stages.tasks.values() if task.unchecked]:
        raise CheckError(f"{crashed[0]} crashed the process that checked it", "Mend it, or leave it out.")
    return f"{len(stages.choices())} arm(s) pass the checks that `run` makes"


def find_arms(suite: Suite, classes: int, device: DeviceType) -> list[PlannedArm]:
    return matched(suite, expand(suite), classes, device)


def network_key(arm: PlannedArm) -> str:
    """Arms that are equal in this take equally long for an image."""
    budget = arm.budget
    return digest([arm.model.identity(), budget.image_size, budget.batch_size, budget.precision])


def triton_sides(suite: Suite) -> list[int]:
    """Return the sides of the suite's grids that are open to Triton."""
    grids = {layer.grid for arm in expand(suite) for layer in open_filters(_build(arm, 1))}
    return sorted(height for height, width in grids if height == width and fused.takes_grid((height, width)))


def time_model(
    arm: PlannedArm,
    classes: int,
    ranks: int,
    device: torch.device,
    triton: Collection[TritonCase],
) -> Timed:
    """Step as a run would, but with no torch.compile, which would take minutes for each model."""
    budget, on_gpu = arm.budget, device.type == "cuda"
    model = _build(arm, classes)
    options = Options(device="cuda" if on_gpu else "cpu", compile=False)
    chosen = choose(options, budget, model, budget.precision, Ranks(device))
    use_triton(model, chosen.precision, triton)
    stepper = Stepper(
        model.to(device).train(),
        budget,
        chosen.precision,
        Ranks(device),
        micro_batch=chosen.micro_batch,
        compiled=False,
        cuda_graph=chosen.cuda_graph,
    )

    def stepping(images: int) -> Callable[[], object]:
        inputs = torch.randn(images, 3, budget.image_size, budget.image_size, device=device)
        targets = torch.rand(images, classes, device=device).softmax(1)
        return lambda: stepper(inputs, targets, budget.min_lr)

    images = math.ceil(budget.batch_size / ranks)
    if not on_gpu:
        keep_freed_memory()
        few = stepping(2)
        few()
        started = clock(device)
        few()
        images = min(images, chosen.micro_batch, max(4, int(2 * CPU_STEP_S / (clock(device) - started))))
    with hardware.gpu_arithmetic(chosen.precision, device):
        step = stepping(images)
        for _ in range(WARM_UP_STEPS + 1 if on_gpu else 1):
            step()
        seconds = _seconds_a_call(step, device)
    return Timed(arm, images / seconds, sum(tensor.nbytes for tensor in model.state_dict().values()))


def add_up(suite: Suite, data: DataFacts, timings: list[Timed], cores: int | None) -> Estimate:
    """There is a timing for each arm. `cores` is None on a GPU."""
    seeds, trials = len(suite.seeds), len(suite.settings) if suite.search else 0
    models = []
    for timed in timings:
        budget = timed.arm.budget
        steps = _steps(budget, data, seeds, trials, suite.search.validation if suite.search else 0)
        step_s, load_s = 1 / timed.images_per_second, 1 / (data.images_per_second or math.inf)
        # A GPU's loader works beside the step. A CPU's takes turns with it.
        image_s = step_s + load_s if cores else max(step_s, load_s)
        hours = steps * budget.batch_size * image_s * (cores or 1) / 3600 if steps else None
        # A checkpoint holds the weights, two moments and any average. One is written before the oldest goes.
        disk = (seeds + trials) * ((3 + bool(budget.ema_decay)) * (KEPT + 1) * timed.weight_bytes + MIB)
        name = arm_text(timed.arm)
        models.append(ModelEstimate(model=name, images_per_second=1 / image_s, hours=hours, disk_bytes=disk))
    arms = len(expand(suite)) if timings else 0
    is_whole, has_length = 0 < len(timings) == arms, all(model.hours is not None for model in models)
    return Estimate(
        suite=suite.name,
        unit="core-hours" if cores else "GPU-hours",
        models=tuple(models),
        hours=sum(model.hours or 0 for model in models) if is_whole and has_length else None,
        disk_bytes=sum(model.disk_bytes for model in models) if is_whole else None,
        assumptions=(
            f"From a few steps on {f'{cores} core(s)' if cores else 'one GPU, without torch.compile'}. "
            f"Hours and disk are for {arms} arm(s), each with {f'{trials} trials and ' * bool(trials)}"
            f"{seeds} seed(s).",
            "Evaluation and the ranks' traffic are left out. Disk is the most that unfinished runs hold.",
            *([] if data.images_per_second else [_without_data(data, has_length)]),
        ),
    )


def _steps(budget: Budget, data: DataFacts, seeds: int, trials: int, share: float) -> int | None:
    """Of all of an arm's runs. Its trials train on less than the whole split."""
    if budget.steps or not data.train_images:
        return budget.steps and (seeds + trials) * budget.steps
    left = data.train_images - (0 if data.has_validation else round(share * data.train_images))
    return seeds * budget.total_steps(data.train_images) + trials * budget.total_steps(left)


def _without_data(data: DataFacts, has_length: bool) -> str:
    if data.train_images:
        return f"No data was read, so loading is left out, and {data.name}'s size is assumed."
    return "No data was read, so loading is left out." + ("" if has_length else " Give --data for the hours.")


def _build(arm: PlannedArm, classes: int) -> nn.Module:
    size, drop_path = arm.budget.image_size, arm.budget.drop_path
    return build_model(arm.model, num_classes=classes, img_size=size, drop_path_rate=drop_path)


def _seconds_a_call(call: Callable[[], object], device: torch.device) -> float:
    started, calls = clock(device), 0
    while calls < MOST_TIMED_CALLS and (not calls or clock(device) - started < TIMED_S):
        call()
        calls += 1
    return (clock(device) - started) / calls
