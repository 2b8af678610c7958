"""Check that a file's weights belong to a model, and load them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timm.models import get_pretrained_cfg, is_model
from torch import nn

from dccbench.errors import InputError
from dccbench.models.weights.official_keys import convert_with_timm, rename_keys
from dccbench.models.weights.read import Weights, read_weights
from dccbench.models.weights.resize import fit_to_grid
from dccbench.spec.model import ModelSpec

KEYS_SHOWN = 3
# BatchNorm's step counter affects no output, and files from before it existed lack it.
OPTIONAL_SUFFIX = ".num_batches_tracked"


@dataclass(frozen=True)
class LoadedCheckpoint:
    head_replaced: bool
    """The file has another class count, so the model kept its own untrained head."""
    resized: bool
    """The file is for another image size, so its positional embeddings or filters were interpolated."""


def load_checkpoint(model: nn.Module, spec: ModelSpec, path: str | Path) -> LoadedCheckpoint:
    """Load a file into `model`, built from `spec` and not yet wrapped. A refused file changes nothing."""
    path = Path(path).expanduser()
    own: Weights = model.state_dict()
    weights = read_weights(path)
    stored_sizes = {key: tensor.numel() for key, tensor in weights.items()}
    if _differences(weights, own):
        weights = convert_with_timm(rename_keys(weights, spec.architecture), model)
    for key in weights.keys() & own.keys():
        weights[key] = fit_to_grid(model, key, weights[key], own[key])
    for_other_classes = _head_for_other_classes(model, weights, own)
    weights = {key: tensor for key, tensor in weights.items() if key not in for_other_classes}
    weights |= {key: own[key] for key in for_other_classes if key in own}
    if differences := _differences(weights, own):
        raise InputError(f"{path} does not fit {spec.name}: {differences}. {_advice(weights, own)}")
    model.load_state_dict(own | weights)
    resized = any(
        stored_sizes.get(key, own[key].numel()) != own[key].numel() for key in own.keys() - for_other_classes
    )
    return LoadedCheckpoint(bool(for_other_classes), resized)


def checkpoint_classes(spec: ModelSpec, path: str | Path) -> int | None:
    """Return a file's class count, or None if it lacks this network's head. Loading it then says more."""
    weights = read_weights(Path(path).expanduser())
    config = get_pretrained_cfg(spec.architecture) if is_model(spec.architecture) else None
    timm_heads = (config and config.classifier) or ()
    for head in (*([timm_heads] if isinstance(timm_heads, str) else timm_heads), "head"):
        if (weight := weights.get(f"{head}.weight")) is not None and weight.ndim >= 2:
            return len(weight)
    return None


def _head_for_other_classes(model: nn.Module, weights: Weights, own: Weights) -> set[str]:
    """Return the file's head keys that differ from the model's in the class count alone."""
    found: Any = getattr(model, "get_classifier", tuple)()
    heads = found if isinstance(found, tuple | list) else [found]
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in heads)
    in_file = [key for key in weights if key.startswith(prefixes)]
    if not any(key.startswith(prefixes) for key in own):  # Built with no classes, as a feature extractor.
        return set(in_file)
    return {
        key
        for key in in_file
        if key in own
        and weights[key].shape != own[key].shape
        and weights[key].shape[1:] == own[key].shape[1:]
    }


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


def _advice(weights: Weights, own: Weights) -> str:
    if weights.keys() == own.keys():
        return "Use the image size and the model arguments that it was trained with."
    return "Use the model that it was trained as."
