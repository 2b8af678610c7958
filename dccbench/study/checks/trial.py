"""Check and count a run's model on the device where it will train. docs/own-mixer.md lists the checks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from dccbench.cost.count import add_up, count_parts, warn_of_caveats
from dccbench.errors import InputError, one_line
from dccbench.models.custom.builder import UserCodeError, naming_the_line
from dccbench.models.custom.network import no_drop_path
from dccbench.models.registry import build_model
from dccbench.models.weights import load_checkpoint
from dccbench.records.formats import Cost
from dccbench.runtime.hardware import autocast, choose_precision
from dccbench.runtime.ranks import own_gpu
from dccbench.runtime.state import isolated_torch_state, seed_everything
from dccbench.spec.model import OWN_NETWORK, ModelSpec
from dccbench.spec.options import DeviceType
from dccbench.spec.run import RunSpec
from dccbench.study.checks import arguments, mixing, randomness, weights
from dccbench.study.checks.outputs import Watched, check_logits
from dccbench.study.checks.state import check_state
from dccbench.training.task import Task

NOT_YET_COUNTED = Cost(params=0, macs=0, macs_without_fft=0, uncounted=("a model that only its job can run",))
# So high that some path is dropped for one of two images.
_HIGH_DROP_PATH = 0.9

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tried:
    cost: Cost
    own_regularisation: tuple[str, ...] = ()


def device_for(model: ModelSpec, device_type: DeviceType) -> DeviceType:
    """A user's code may run only on a GPU. Any other model is checked best on a CPU, in fp32."""
    return "cuda" if model.user_code and device_type == "cuda" and torch.cuda.is_available() else "cpu"


def is_out_of_reach(model: ModelSpec, device_type: DeviceType) -> bool:
    """Whether a user's code will train on a GPU that is not here, as on a login node."""
    return bool(model.user_code) and device_for(model, device_type) != device_type


def try_model(spec: RunSpec, device_type: DeviceType, checkpoint: Path | None = None) -> Tried:
    device = device_for(spec.model, device_type)
    try:
        with isolated_torch_state(device), _naming_failures(spec):
            return _try(spec, device, checkpoint)
    except UserCodeError as error:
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
    classes, code = len(spec.data.classes), spec.model.user_code
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))

    def build(seed: int, drop_path: float = 0.0) -> nn.Module:
        seed_everything(seed, 0, 0)
        return build_model(spec.model, num_classes=classes, img_size=size, drop_path_rate=drop_path)

    def train_once(model: nn.Module) -> tuple[Tensor, bool]:
        """Return the logits, and whether the model drew noise for them."""
        with placed(model, device_type, precision), randomness.drawing() as drawn:
            logits = model.train()(images.to(next(model.parameters()).device))
        check_logits(logits, len(images), classes)
        return logits, bool(drawn)

    build_variant = partial(build_model, num_classes=classes, img_size=size)
    arguments.refuse_quoted(spec.model)
    arguments.refuse_swallowed(spec.model, build_variant)
    if spec.budget.drop_path:
        build(0, spec.budget.drop_path)  # some networks have none
    if spec.budget.drop_path and spec.model.architecture == OWN_NETWORK:
        # Its **kwargs may swallow the rate, and any noise that it draws may be its own dropout's.
        with_rate, draws_noise = train_once(build(0, _HIGH_DROP_PATH))
        if not draws_noise or torch.equal(with_rate, train_once(build(0))[0]):
            raise no_drop_path(name)
    # Without the budget's drop path, any noise in training is the model's own.
    watched = Watched(model := build(0), size, classes)
    weights.refuse_untrainable(model)
    mixing.check_tokens(model, spec.model)
    mixing.check_channels(watched, spec.model, build_variant)
    if checkpoint:
        load_checkpoint(model, spec.model, checkpoint, is_compared=isinstance(spec.init, RunSpec))
    weights.shake(model)
    with placed(model, device_type, precision):
        mixing.check_mixing(watched, spec.model)
        mixes_the_batch = bool(code) and mixing.mixes_the_batch_in_training(watched)
        cost = add_up(count_parts(model, name, size))
    # Placed anew, since autocast would reuse the copies of the weights that it made without gradients.
    logits, draws_noise = train_once(model)
    weights.check_gradients(model, logits, name)
    warn_of_caveats(name, cost)
    if code:
        randomness.check_seeds(lambda seed: train_once(build(seed)), name)
        train_once(of_another_seed := build(1))
        with placed(model, device_type, precision):
            check_state(watched, Watched(of_another_seed, size, classes), name)
    found = randomness.own_noise(model) if draws_noise else ()
    if mixes_the_batch:
        found += ("mixing across the batch",)
    if found:
        log.warning(
            "%s has regularisation of its own, which the budget does not give the others: %s. "
            "It is reported beside the score.",
            name,
            ", ".join(found),
        )
    return Tried(cost, found)


@contextmanager
def _naming_failures(spec: RunSpec) -> Iterator[None]:
    try:
        with naming_the_line(spec.model.user_code):
            yield
    except InputError:
        raise
    except Exception as error:
        size = spec.budget.image_size
        raise InputError(f"model {spec.model.name}: fails on {size} px images: {one_line(error)}") from error
