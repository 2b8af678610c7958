"""From a model's spec to its token mixer. The bundled ones and a user's are built alike."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from dccbench.errors import InputError
from dccbench.models.backbone import MixerFactory, mixer_at
from dccbench.models.classifier import Size
from dccbench.models.mixers import field
from dccbench.models.mixers.fourier import DynamicCircularConv, GlobalFilter
from dccbench.models.mixers.own import own_factory
from dccbench.spec.model import ModelSpec

# By the architecture that puts each in the shared backbone. With none, tokens meet only in the final mean.
MIXERS: dict[str, Callable[..., nn.Module | None]] = {
    "afno": field.AFNO,
    "attention": field.Attention,
    "dccnet": DynamicCircularConv,
    "depthwise": field.Depthwise,
    "dynamic_filter": field.DynamicFilter,
    "fnet": field.FNet,
    "gfnet": GlobalFilter,
    "linear_attention": field.LinearAttention,
    "no_mixer": lambda dim, grid: None,
    "pooling": field.Pooling,
    "token_mlp": field.TokenMlp,
}


def mixer_keywords(spec: ModelSpec) -> set[str]:
    """A bundled mixer's arguments stand among its backbone's. A user's mixer keeps its own apart."""
    if spec.mixer:
        return set()
    return set(inspect.signature(MIXERS[spec.architecture]).parameters) - {"dim", "grid"}


def mixer_factory(spec: ModelSpec, **overrides: Any) -> MixerFactory:
    if spec.mixer:
        return own_factory(spec.mixer)
    if spec.architecture not in MIXERS:
        raise InputError(
            f"{spec.name} is a whole network, with no mixer that stands alone. "
            "Give a model in the shared backbone, such as attention_ti."
        )
    arguments = spec.arguments | overrides
    return partial(
        MIXERS[spec.architecture], **{k: arguments[k] for k in mixer_keywords(spec) & {*arguments}}
    )


def build_mixer(spec: ModelSpec, dim: int, grid: Size, layer_index: int = 0) -> nn.Module:
    """Build a model's mixer alone, for any width and grid, without running it."""
    try:
        mixer = mixer_at(mixer_factory(spec), dim, grid, layer_index)
    except ValueError as error:
        raise InputError(f"model {spec.name}: {str(error).removesuffix('.')}.") from error
    if mixer is None:
        raise InputError(f"{spec.name} has no mixer. Leave it out.")
    return mixer
