"""Probe what a run's code computes: two training steps and a few batches, on fixed inputs.

Each trace is taken twice, the second time with a jitter that is far larger than rounding. How far that moves
a value sets its tolerance, so an ill-conditioned network is not mistaken for another on a second machine.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dccbench.data.batches import TrainingBatches
from dccbench.data.splits import DecodedSplit
from dccbench.errors import InputError
from dccbench.models.registry import build_model
from dccbench.records.behaviour import PART_NAMES, Behaviour, Trace, differing_parts
from dccbench.records.folder import WEIGHTS, file_sha256
from dccbench.records.formats import Result
from dccbench.runtime.hardware import autocast, choose_precision
from dccbench.runtime.ranks import Ranks, own_gpu
from dccbench.runtime.state import isolated_torch_state, seed_everything
from dccbench.spec.budget import Budget, Precision
from dccbench.spec.files import digest
from dccbench.spec.model import ModelSpec
from dccbench.spec.options import DeviceType
from dccbench.spec.run import RunSpec
from dccbench.training.optimiser import learning_rate
from dccbench.training.step import Stepper
from dccbench.training.task import Task

# Stored traces are compared with new ones, so a change to anything that is computed here needs a new method.
METHOD = 1
IMAGES, STEPS = 4, 2
# Added to every weight, so that a gate which starts at zero hides nothing.
SHAKE = 0.02
JITTER: dict[Precision, float] = {"fp32": 1e-5, "bf16": 1e-3, "fp16": 1e-3}
JITTER_MARGIN = 5
# Of a tensor's norm. Gradients jump where rounding moves one input across a ReLU's kink, and outputs do not.
SMOOTH_TOLERANCE, ROUGH_TOLERANCE = 1e-4, 1e-2
# A prime, so that the rows of a wide matrix do not repeat.
NOISE_PERIOD = 65521
SMALL_SIZE, SMALL_CLASSES = 16, 5
BACKBONE = ModelSpec(
    name="", label="", architecture="pooling", arguments={"embed_dim": 8, "depth": 2, "patch_size": 4}
)
CPU = torch.device("cpu")

# A tensor's values, and the share of their norm by which any machine may differ.
Reading = tuple[NDArray[np.float32], float]
Readings = Iterator[Reading]


def probe_behaviour(spec: RunSpec, device_type: DeviceType = "cpu") -> Behaviour:
    """A user's code that cannot run on a CPU is probed on the GPU that it will train on."""
    budget, classes = probe_budget(spec.budget), len(spec.data.classes)
    small = budget.model_copy(update={"image_size": SMALL_SIZE})
    with isolated_torch_state():
        torch.set_num_threads(1)
        try:
            network = trace_network(spec.model, budget, classes)
        except Exception:
            if device_type == "cpu" or not spec.model.user_code:
                raise
            gpu = torch.device("cuda", own_gpu())
            with torch.cuda.device(gpu):
                precision = choose_precision(spec.budget.precision, gpu)
                network = trace_network(spec.model, budget, classes, gpu, precision)
        return Behaviour(
            traces={
                "network": network,
                "batches": _trace([small.identity()], lambda _: _batches(small), 0.0),
                "backbone": trace_network(BACKBONE, small, SMALL_CLASSES),
            }
        )


def keep_behaviour(task: Task, *, resumes: bool) -> None:
    """Record what this process computes. A user's helpers may have been edited since the plan."""
    spec, planned = task.spec, task.behaviour
    found = planned if planned and not spec.model.user_code else probe_behaviour(spec, task.options.device)
    begun = Behaviour.read(task.folder) if resumes else None
    # Code that runs only on a GPU could not be compared with its other seeds where it was submitted.
    others = [] if planned else task.folder.parent.glob(f"{task.folder.name.rpartition('-seed')[0]}-seed*/")
    finished = [Behaviour.read(folder) for folder in others if (folder / Result.FILE_NAME).exists()]
    for earlier, moment in (
        ([planned], "this run was planned. Launch again"),
        ([begun, *finished], "this model's runs here were begun. Use another --out"),
    ):
        if parts := [part for part in differing_parts([found, *earlier]) if part != "backbone"]:
            raise InputError(f"{PART_NAMES[parts[0]]} has changed since {moment}.")
    found.write(task.folder)


def keep_outputs(folder: Path, spec: RunSpec) -> None:
    """Call this once the final weights are saved."""
    if behaviour := Behaviour.read(folder):
        behaviour.model_copy(update={"outputs": trace_outputs(folder, spec, spec.model)}).write(folder)


def trace_outputs(folder: Path, spec: RunSpec, model: ModelSpec) -> Trace | None:
    """Return the logits of a run's final weights in this code, or None where a CPU cannot give them."""

    def read(jitter: float) -> Readings:
        seed_everything(0, 0, 0)
        logits = built(_images(_Noise(), spec.budget.image_size, jitter))
        return (_reading(each, 10 * SMOOTH_TOLERANCE) for each in logits)

    with suppress(Exception), isolated_torch_state(), torch.no_grad():
        built = build_model(model, num_classes=len(spec.data.classes), img_size=spec.budget.image_size).eval()
        built.load_state_dict(safetensors.torch.load((folder / WEIGHTS).read_bytes()))
        return _trace([spec.name], read, JITTER["fp32"])
    return None


def gives_the_same_outputs(folder: Path, spec: RunSpec, model: ModelSpec) -> bool | None:
    """Whether this model, in today's code, computes with a finished run's weights what the run did.

    None where that cannot be told: the run is older than these records, or needs a GPU, or has no weights.
    """
    stored, result = Behaviour.read(folder), Result.read(folder)
    if not (stored and stored.outputs and result and (found := trace_outputs(folder, spec, model))):
        return None
    if result.weights_sha256 != file_sha256(folder / WEIGHTS):
        return None  # loading them says that they are damaged
    return not found.differs_from(stored.outputs)


def probe_budget(budget: Budget) -> Budget:
    """Return the budget with one length and one set of rates, which all trials of a search then share.

    The epsilon is large, since Adam would otherwise step by the sign of gradients that are only rounding.
    """
    fixed = {"batch_size": IMAGES, "epochs": None, "steps": 8, "warmup_epochs": None, "warmup_steps": 2}
    rates = {"lr": 5e-3, "min_lr": 1e-3, "warmup_lr": 2e-3, "adam_eps": 1e-3, "precision": "fp32"}
    decays = {"weight_decay": 10.0 * bool(budget.weight_decay), "ema_decay": 0.5 * bool(budget.ema_decay)}
    return budget.model_copy(update=fixed | rates | decays)


def trace_network(
    model: ModelSpec, budget: Budget, classes: int, device: torch.device = CPU, precision: Precision = "fp32"
) -> Trace:
    def read(jitter: float) -> Readings:
        seed_everything(0, 0, 0)
        # torch 2.12 changed how it draws from this distribution, which changes no model.
        with mock.patch("torch.nn.init._no_grad_trunc_normal_", _clamped_normal):
            built = build_model(
                model, num_classes=classes, img_size=budget.image_size, drop_path_rate=budget.drop_path
            )
        return _train(built, budget, classes, device, precision, jitter)

    subject = [model.identity(), budget.identity(), classes, device.type, precision]
    return _trace(subject, read, JITTER[precision])


@torch.no_grad()
def _clamped_normal(tensor: Tensor, mean: float, std: float, low: float, high: float, **_: object) -> Tensor:
    return tensor.normal_(mean, std).clamp_(low, high)


def _train(
    model: nn.Module, budget: Budget, classes: int, device: torch.device, precision: Precision, jitter: float
) -> Readings:
    """Yield the weights' shapes and first values, the logits, the first gradients and the trained weights."""
    draw = _Noise()
    weights = [each for each in model.parameters() if each.requires_grad]
    yield np.array([side for each in weights for side in each.shape], np.float32), 0.0
    yield from (_reading(each, ROUGH_TOLERANCE) for each in weights)
    with torch.no_grad():
        for each in weights:
            # Away from zero, so that a rate or a variance keeps its sign.
            shake = SHAKE * draw(each.shape)
            each.add_(torch.where(each == 0, shake, shake.copysign(each)))
            each.mul_(1 + jitter * draw(each.shape))
    images = _images(draw, budget.image_size, jitter).to(device)
    targets = (3 * draw((IMAGES, classes))).softmax(dim=1).to(device)

    def logits() -> Tensor:
        with torch.no_grad(), autocast(precision, device):
            found: Tensor = model.to(device).eval()(images)
        return found

    yield from (_reading(each, SMOOTH_TOLERANCE) for each in logits())
    stepper = Stepper(model.train(), budget, precision, Ranks(device), micro_batch=IMAGES, compiled=False)
    for step in range(STEPS):
        seed_everything(0, 1 + step, 0)
        stepper.compute_gradients(images, targets)
        if step == 0:
            yield from (_reading(each.grad, ROUGH_TOLERANCE) for each in weights if each.grad is not None)
        stepper.update_weights(budget.lr)
    with stepper.average.in_the_model():
        yield from (_reading(each, ROUGH_TOLERANCE) for each in weights)
        # These also show what training did to buffers, such as batch norm's statistics.
        yield from (_reading(each, ROUGH_TOLERANCE) for each in logits())


def _batches(budget: Budget) -> Readings:
    assert budget.steps
    pixels = np.random.RandomState(0).randint(0, 256, (4 * IMAGES, SMALL_SIZE, SMALL_SIZE, 3), np.uint8)
    split = DecodedSplit(pixels, np.arange(len(pixels)) % SMALL_CLASSES)
    batches = TrainingBatches(split, SMALL_CLASSES, budget, 0, CPU, 0)
    for step, batch in enumerate(batches.at_steps(range(budget.steps), np.arange(IMAGES))):
        # Libraries may round a resized pixel either way.
        yield _reading(batch.inputs, 5 * ROUGH_TOLERANCE)
        yield _reading(batch.targets, SMOOTH_TOLERANCE)
        rate = learning_rate(budget, step, budget.warmup_steps or 0, budget.steps)
        yield _reading(torch.tensor(rate), SMOOTH_TOLERANCE)


def _trace(subject: list[object], read: Callable[[float], Readings], jitter: float) -> Trace:
    draw, values, tolerances = _Noise(), [], []
    # One after the other, since both draw from the global generators.
    for (plain, share), (jittered, _) in zip(list(read(0.0)), read(jitter), strict=True):
        exact = plain.astype(np.float64)
        values.append(float(f"{exact @ draw(plain.shape).numpy():.7g}"))
        tolerance = share * np.linalg.norm(exact) + JITTER_MARGIN * np.linalg.norm(exact - jittered)
        # The last term covers the digits that are not stored.
        tolerances.append(float(f"{tolerance + 2e-6 * abs(values[-1]):.2g}"))
    return Trace(subject=digest([METHOD, *subject])[:12], values=tuple(values), tolerances=tuple(tolerances))


def _reading(tensor: Tensor, share: float) -> Reading:
    return tensor.detach().float().nan_to_num(0, 0, 0).cpu().flatten().numpy(), share


def _images(draw: "_Noise", size: int, jitter: float) -> Tensor:
    shape = (IMAGES, 3, size, size)
    return draw(shape) * (1 + jitter * draw(shape))


class _Noise:
    """Normal values from one short table, since drawing millions would take longer than the steps do."""

    def __init__(self) -> None:
        self._calls = 0

    def __call__(self, shape: tuple[int, ...]) -> Tensor:
        self._calls += 1
        start, count = self._calls * 7919 % NOISE_PERIOD, math.prod(shape)
        period = _noise_table()[start : start + min(count, NOISE_PERIOD)]
        return torch.from_numpy(np.resize(period, shape))


@cache
def _noise_table() -> NDArray[np.float32]:
    """Two periods. NumPy promises that this generator's draws never change."""
    return np.tile(np.random.RandomState(0).standard_normal(NOISE_PERIOD).astype(np.float32), 2)
