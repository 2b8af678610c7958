"""Find the weights in a file that belong to a model, and load them."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dccbench.errors import InputError
from dccbench.models.custom.builder import naming_the_line
from dccbench.models.weights.official_keys import convert_with_timm, rename_keys
from dccbench.models.weights.read import Place, Weights, read_tensors
from dccbench.models.weights.resize import RESIZE_METHOD, fit_to_grid
from dccbench.models.weights.same_network import check_trained_as
from dccbench.models.weights.sets import WeightSet, candidate_sets
from dccbench.spec.model import IMAGENET_CLASSES, ModelSpec

log = logging.getLogger(__name__)

KEYS_SHOWN = 3
# BatchNorm's step counter affects no output, and files from before it existed lack it.
OPTIONAL_SUFFIX = ".num_batches_tracked"
# thop leaves these in every module whose operations it has counted.
COUNTERS = ("total_ops", "total_params")


@dataclass(frozen=True)
class FittedWeights:
    """One of a file's sets of weights, brought as near to a model as it can be."""

    set_name: str
    weights: Weights
    differences: str
    ignored: list[str]
    # The file's class count, if it is not the model's. The model then keeps its own untrained head.
    other_classes: int | None
    # The file is for another image size, so its positional embeddings or filters were interpolated.
    resized: bool
    # The file's other sets that fit the model, such as an averaged one.
    other_sets: tuple[str, ...] = ()


def load_checkpoint(
    model: nn.Module, spec: ModelSpec, path: str | Path, *, is_compared: bool = False
) -> FittedWeights:
    """Load a file into `model`, built from `spec` and not yet wrapped. A refused file changes nothing.

    `is_compared` says that the caller has found `spec` to be the network of the run that wrote the file.
    """
    path = Path(path).expanduser()
    return _load(model, spec, path, read_tensors(path), None, None if is_compared else {})


def build_with_checkpoint(
    build: Callable[..., nn.Module],
    spec: ModelSpec,
    path: str | Path,
    class_count: int | None,
    set_name: str | None,
    overrides: dict[str, Any] | None,
) -> tuple[nn.Module, FittedWeights]:
    """Load a file into `build(num_classes=...)`, which has the file's class count unless one is given.

    `overrides` are as `check_trained_as` takes them.
    """
    path = Path(path).expanduser()
    tensors = read_tensors(path)
    model = build(num_classes=IMAGENET_CLASSES if class_count is None else class_count)
    # Only a model can tell which of the file's tensors are its head.
    if class_count is None and (in_file := _choose(model, spec, path, tensors, set_name).other_classes):
        model = build(num_classes=in_file)
    return model, _load(model, spec, path, tensors, set_name, overrides)


def _load(
    model: nn.Module,
    spec: ModelSpec,
    path: Path,
    tensors: dict[Place, Weights],
    set_name: str | None,
    overrides: dict[str, Any] | None,
) -> FittedWeights:
    fit = _choose(model, spec, path, tensors, set_name)
    check_trained_as(path, spec, overrides, resized=fit.resized)
    model.load_state_dict(model.state_dict() | fit.weights)
    if (others := ", ".join(map(repr, fit.other_sets))) and set_name is None:
        log.warning("%s: took the weights %r. It also holds %s.", path, fit.set_name, others)
    if fit.ignored:
        log.info("%s: ignored %s, as no part of %s.", path, _first(fit.ignored), spec.name)
    return fit


def _choose(
    model: nn.Module, spec: ModelSpec, path: Path, tensors: dict[Place, Weights], set_name: str | None
) -> FittedWeights:
    own: Weights = model.state_dict()
    fits = [_fit(found, model, spec) for found in candidate_sets(tensors, own.keys())]
    fitting = [fit for fit in fits if not fit.differences]
    if set_name is not None and not any(fit.set_name == set_name for fit in fits):
        names = ", ".join(repr(fit.set_name) for fit in fitting or fits)
        raise InputError(f"{path} has no weights named {set_name!r}, only {names}. Choose one of those.")
    wanted = [fit for fit in fits if set_name in (None, fit.set_name)]
    if (chosen := next((fit for fit in wanted if not fit.differences), None)) is None:
        nearest = max(wanted, key=lambda fit: len(own.keys() & fit.weights.keys()))
        raise InputError(
            f"{path} does not fit {spec.name}: {nearest.differences}. {_advice(nearest.weights, own, spec)}"
        )
    return replace(chosen, other_sets=tuple(fit.set_name for fit in fitting if fit is not chosen))


def _fit(found: WeightSet, model: nn.Module, spec: ModelSpec) -> FittedWeights:
    own: Weights = model.state_dict()
    weights = stored = found.weights
    if _differences(stored, own):
        stored = rename_keys(stored, spec.architecture)
        weights = convert_with_timm(stored, model)
    ignored = [key for key in weights if key not in own and _is_bookkeeping(key, weights[key], model)]
    weights = {key: tensor for key, tensor in weights.items() if key not in ignored}
    head = _head_for_other_classes(model, weights, own)
    other_classes = len(weights[head[-1]]) if head else None
    with naming_the_line(spec.user_code):
        for key in weights.keys() & own.keys() - {*head}:
            weights[key] = fit_to_grid(model, key, weights[key], own[key])
    resized = any(tensor.numel() != weights[key].numel() for key, tensor in stored.items() if key in weights)
    weights = {key: tensor for key, tensor in weights.items() if key not in head}
    weights |= {key: own[key] for key in head if key in own}
    return FittedWeights(found.name, weights, _differences(weights, own), ignored, other_classes, resized)


def _is_bookkeeping(key: str, tensor: Tensor, model: nn.Module) -> bool:
    """Whether a tensor that the model lacks is a loss, a counter or the like, and not another network's."""
    owner, _, name = key.rpartition(".")
    # A buffer that the model rebuilds for itself is in no state dict of its own.
    if not tensor.is_floating_point() or name in COUNTERS or key in dict(model.named_buffers()):
        return True
    if not owner:
        return tensor.ndim < 3  # tokens and positional embeddings have three axes or more
    is_layer = name in ("weight", "bias") and not re.search("loss|criterion", owner, re.IGNORECASE)
    return owner.partition(".")[0] not in dict(model.named_children()) and not is_layer


def _head_for_other_classes(model: nn.Module, weights: Weights, own: Weights) -> list[str]:
    """Return the file's head keys that differ from the model's in the class count alone."""
    # A user's network may not name its head, which is then its last layer with an output for each class.
    layers = (each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d))
    last = [each for each in layers if len(each.weight) == getattr(model, "num_classes", None)][-1:]
    found: Any = getattr(model, "get_classifier", lambda: last)()
    heads = found if isinstance(found, tuple | list) else [found]
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in heads)
    in_file = [key for key in weights if key.startswith(prefixes) and weights[key].ndim]
    if not any(key.startswith(prefixes) for key in own):  # Built with no classes, as a feature extractor.
        return in_file
    return [
        key
        for key in in_file
        if key in own
        and weights[key].shape != own[key].shape
        and weights[key].shape[1:] == own[key].shape[1:]
    ]


def _differences(weights: Weights, own: Weights) -> str:
    kinds = {
        "the file lacks": [key for key in own if key not in weights and not key.endswith(OPTIONAL_SUFFIX)],
        "the model has no": [key for key in weights if key not in own],
        "shapes differ at": [
            f"{key} (file {list(weights[key].shape)}, model {list(tensor.shape)})"
            for key, tensor in own.items()
            if key in weights and weights[key].shape != tensor.shape
        ],
    }
    return "; ".join(f"{kind} {_first(keys)}" for kind, keys in kinds.items() if keys)


def _first(keys: list[str]) -> str:
    rest = f" and {len(keys) - KEYS_SHOWN} more" if len(keys) > KEYS_SHOWN else ""
    return ", ".join(keys[:KEYS_SHOWN]) + rest


def _advice(weights: Weights, own: Weights, spec: ModelSpec) -> str:
    if weights.keys() == own.keys() and spec.user_code:
        return (
            f"{spec.user_code.name} does not say how its weights are resized. For another image size, "
            f"give it the method {RESIZE_METHOD}(name, stored), as docs/own-mixer.md shows."
        )
    if weights.keys() == own.keys():
        return "Use the image size and the model arguments that it was trained with."
    return "Use the model that it was trained as."
