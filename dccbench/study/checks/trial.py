"""Check and count a run's model on the device where it will train. docs/own-mixer.md lists the checks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from dccbench.cost.count import add_up, count_parts, warn_of_caveats
from dccbench.errors import InputError, one_line
from dccbench.models.mixers.own import MixerError, naming_the_line
from dccbench.models.registry import build_model
from dccbench.models.weights import load_checkpoint
from dccbench.records.formats import Cost
from dccbench.runtime.hardware import autocast, choose_precision
from dccbench.runtime.ranks import own_gpu
from dccbench.runtime.state import apart_from_the_caller, seed_everything
from dccbench.spec.model import ModelSpec
from dccbench.spec.options import DeviceType
from dccbench.spec.run import RunSpec
from dccbench.study.checks import mixing, randomness, weights
from dccbench.training.task import Task

NOT_YET_COUNTED = Cost(params=0, macs=0, macs_without_fft=0, uncounted=("a model that only its job can run",))

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tried:
    cost: Cost
    own_regularisation: tuple[str, ...] = ()


def device_for(model: ModelSpec, device_type: DeviceType) -> DeviceType:
    """A user's mixer may run only on a GPU. Any other model is checked best on a CPU, in fp32."""
    return "cuda" if model.mixer and device_type == "cuda" and torch.cuda.is_available() else "cpu"


def is_out_of_reach(model: ModelSpec, device_type: DeviceType) -> bool:
    """Whether a user's mixer will train on a GPU that is not here, as on a login node."""
    return bool(model.mixer) and device_for(model, device_type) != device_type


def try_model(spec: RunSpec, device_type: DeviceType, checkpoint: Path | None = None) -> Tried:
    device = device_for(spec.model, device_type)
    try:
        with apart_from_the_caller(device), _naming_failures(spec):
            return _try(spec, device, checkpoint)
    except MixerError as error:
        if not is_out_of_reach(spec.model, device_type):
            raise
        log.warning("%s does not run on this CPU (%s). Its jobs will check it.", spec.model.name, error)
        return Tried(NOT_YET_COUNTED)
    finally:
        torch.cuda.empty_cache()  # for the runs, which have processes of their own


def checked_in_job(task: Task) -> Task:
    return task.model_copy(update=vars(try_model(task.spec, task.options.device))) if task.unchecked else task


@contextmanager
def placed(model: nn.Module, device_type: DeviceType, precision: str) -> Iterator[None]:
    """Run it as training will, since some GPU kernels take half precision alone. A CPU keeps to fp32."""
    on_gpu = device_type == "cuda"
    device = torch.device("cuda", own_gpu()) if on_gpu else torch.device("cpu")
    with (
        torch.cuda.device(device) if on_gpu else nullcontext(),
        autocast(choose_precision(precision if on_gpu else "fp32", device), device),
    ):
        model.to(device)
        yield


def _try(spec: RunSpec, device_type: DeviceType, checkpoint: Path | None) -> Tried:
    name, size, precision = spec.model.name, spec.budget.image_size, spec.budget.precision

    def build(seed: int, drop_path: float = 0.0) -> nn.Module:
        seed_everything(seed, 0, 0)
        classes = len(spec.data.classes)
        return build_model(spec.model, num_classes=classes, img_size=size, drop_path_rate=drop_path)

    if spec.budget.drop_path:
        build(0, spec.budget.drop_path)  # some networks have none
    # Without the budget's drop path, any noise in training is the model's own.
    model = build(0)
    weights.refuse_untrainable(model)
    mixing.check_tokens(model, spec.model)
    if checkpoint:
        load_checkpoint(model, spec.model, checkpoint)
    weights.shake(model)
    with placed(model, device_type, precision):
        mixing.check_mixing(model, name, size)
        cost = add_up(count_parts(model, name, size))
    images = mixing.noise(model, 2, 3, size, size)
    # Entered anew, since autocast would reuse the copies of the weights that it made without gradients.
    with placed(model, device_type, precision), randomness.drawing() as drawn:
        logits = model.train()(images)
    weights.check_gradients(model, logits, name)
    warn_of_caveats(name, cost)
    if spec.model.mixer:

        def first_step(seed: int) -> nn.Module:
            with placed(fresh := build(seed), device_type, precision), torch.no_grad():
                fresh.train()(images)
            return fresh

        randomness.check_seeds(first_step, name)
        of_another_seed = first_step(1)
        with placed(model, device_type, precision):
            weights.check_saved(model, of_another_seed, name)
    return Tried(cost, randomness.own_regularisation(model, bool(drawn), name))


@contextmanager
def _naming_failures(spec: RunSpec) -> Iterator[None]:
    try:
        with naming_the_line(spec.model.mixer) if spec.model.mixer else nullcontext():
            yield
    except InputError:
        raise
    except Exception as error:
        size = spec.budget.image_size
        raise InputError(f"model {spec.model.name}: fails on {size} px images: {one_line(error)}") from error
