"""Build a network from a name or a spec."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import to_2tuple
from torch import nn

from dccbench.errors import InputError, one_line, suggest
from dccbench.models.backbone import MixerNet
from dccbench.models.baselines.localvit import LocalViT
from dccbench.models.baselines.pvt import PVT
from dccbench.models.baselines.t2t_vit import T2TViT
from dccbench.models.baselines.vitae import ViTAE
from dccbench.models.classifier import Size
from dccbench.models.custom.builder import UserCodeError, keywords_of
from dccbench.models.custom.mixer import try_once
from dccbench.models.custom.network import build_custom_network, no_drop_path
from dccbench.models.mixers.registry import MIXERS, build_mixer, bundled_keywords, stage_models
from dccbench.records.mixer_copy import MIXER_COPY, kept_model
from dccbench.spec.model import OWN_NETWORK, ModelSpec, is_lone_mixer, load_model
from dccbench.spec.presets import bundled, is_path

# A model file's `architecture` is one of these, one of MIXERS, or a timm name.
BASELINES: dict[str, Callable[..., nn.Module]] = {
    "localvit": LocalViT,
    "pvt": PVT,
    "t2t_vit": T2TViT,
    "vitae": ViTAE,
}
# What timm's networks call the layer that cuts the image into patches.
PATCH_LAYERS = ("patch_embed", "pixel_embed", "stem")
BACKBONE_KEYWORDS = keywords_of(MixerNet).keys() - {"mixers"}


def resolve_model(reference: str, image_size: int) -> ModelSpec:
    if (path := Path(reference).expanduser()).name == MIXER_COPY and path.is_dir():
        return kept_model(path)
    if is_path(reference) or is_lone_mixer(reference) or reference in bundled("model"):
        return load_model(reference, image_size)
    if timm.is_model(reference):
        return ModelSpec(name=reference, label=reference, architecture=reference)
    among_timm = suggest(reference, timm.list_models(), "`dccbench list` shows the bundled models.")
    raise InputError(f"unknown model {reference!r}. {suggest(reference, bundled('model'), among_timm)}")


def build_model(spec: ModelSpec, *, num_classes: int, img_size: int | Size, **arguments: Any) -> nn.Module:
    arguments = {**spec.arguments, **arguments, "num_classes": num_classes}
    # A user's network may mean anything by this key.
    if isinstance(patch_size := arguments.get("patch_size"), int) and spec.architecture != OWN_NETWORK:
        _check_patches(spec, img_size, patch_size)
    try:
        model = _build(spec, img_size, arguments)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, UserCodeError):
            raise
        problem = f"{str(error).removesuffix('.')}." if type(error) is ValueError else one_line(error)
        raise InputError(f"model {spec.name}: {problem}") from error
    for name in PATCH_LAYERS:
        _check_patch_layer(spec, img_size, getattr(model, name, None))
    return model


def is_from_timm(spec: ModelSpec) -> bool:
    return not (spec.has_shared_backbone or spec.user_code or spec.architecture in BASELINES)


def argument_names(spec: ModelSpec) -> set[str]:
    """Return the keys that a model is known to take under `arguments`, without a look at a user's code."""
    if spec.has_shared_backbone:
        return BACKBONE_KEYWORDS | bundled_keywords(spec)
    if is_from_timm(spec):
        return _timm_keywords(spec.architecture) if timm.is_model(spec.architecture) else set()
    return set() if spec.user_code else {*keywords_of(BASELINES[spec.architecture])}


def _build(spec: ModelSpec, img_size: int | Size, arguments: dict[str, Any]) -> nn.Module:
    if is_from_timm(spec):
        return _build_with_timm(spec.architecture, img_size, arguments)
    if spec.user_code and not spec.has_shared_backbone:
        return build_custom_network(spec.user_code, img_size=img_size, **arguments)
    if unknown := [key for key in arguments if key not in argument_names(spec)]:
        if spec.user_code:
            fix = suggest(unknown[0], argument_names(spec), "A mixer's own go under [mixer_arguments].")
            raise InputError(f"its backbone has no argument {unknown[0]!r}. {fix}")
        raise _no_such_argument(spec.architecture, unknown[0], argument_names(spec))
    if not spec.has_shared_backbone:
        return BASELINES[spec.architecture](img_size=img_size, **arguments)
    stages = stage_models(spec.with_arguments(arguments))
    backbone: dict[str, Any] = {"residuals": 1 if spec.architecture == "gfnet" else 2}
    backbone |= {key: value for key, value in arguments.items() if key in BACKBONE_KEYWORDS}
    return MixerNet([partial(_mixer_of, stage) for stage in stages], img_size=img_size, **backbone)


def _mixer_of(stage: ModelSpec, dim: int, grid: Size, layer_index: int) -> nn.Module | None:
    mixer = build_mixer(stage, dim, grid, layer_index)
    if stage.user_code and mixer is not None:
        try_once(mixer, stage.user_code, dim, grid)
    return mixer


def _build_with_timm(name: str, img_size: int | Size, arguments: dict[str, Any]) -> nn.Module:
    if not timm.is_model(name):
        names = [*MIXERS, *BASELINES, *timm.list_models()]
        fix = suggest(name, names, "Use a timm name, or see docs/models.md.")
        raise InputError(f"unknown architecture {name!r}. {fix}")
    plain, origin = name.partition(".")[0], timm.model_entrypoint(name).__module__
    if hasattr(timm.models, plain) and not origin.startswith("timm."):
        raise InputError(f"{origin} has replaced timm's {plain}. Register it under another name.")
    # Some, such as Swin, default to a drop path of their own, and regularisation is the suite's to set.
    arguments = {"drop_path_rate": 0.0, **arguments, "img_size": img_size}
    with suppress(TypeError):
        return timm.create_model(name, **arguments)
    known = _timm_keywords(name)
    # Convolutional networks take no size, and some take no drop path: a rate of 0 suits those too.
    for key in {"img_size", *(() if arguments["drop_path_rate"] else ["drop_path_rate"])} - known:
        del arguments[key]
    try:
        return timm.create_model(name, **arguments)
    except TypeError as error:
        # Some take keywords that no signature shows, so among several the culprit is not certain.
        if len(unknown := arguments.keys() - known) == 1:
            raise _no_such_argument(name, unknown.pop(), known) from error
        raise


@cache
def _timm_keywords(name: str) -> set[str]:
    """timm's entry points take any keyword, and only a network that has been built shows its class."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        classes = type(timm.create_model(name)).mro()
    return {"features_only", "out_indices"}.union(keywords_of(timm.create_model), *map(keywords_of, classes))


def _no_such_argument(architecture: str, key: str, known: set[str]) -> InputError:
    if key == "drop_path_rate":
        return no_drop_path(architecture)
    return InputError(f"{architecture} has no argument {key!r}. {suggest(key, known, 'Remove it.')}")


def _check_patch_layer(spec: ModelSpec, img_size: int | Size, layer: nn.Module | None) -> None:
    if layer is None or not (patch_size := getattr(layer, "patch_size", None)):
        return
    patch = to_2tuple(patch_size)
    conv = next((child for child in layer.children() if isinstance(child, nn.Conv2d)), None)
    if conv is None or conv.kernel_size != patch or conv.stride == patch or isinstance(conv.padding, str):
        _check_patches(spec, img_size, patch_size)
        return
    # Overlapping patches, as in PiT: the last one must reach the edge, or the padding beyond it.
    for side, kernel, stride, pad in zip(to_2tuple(img_size), patch, conv.stride, conv.padding, strict=True):
        travel = side + 2 * pad - kernel
        if travel < 0 or travel % stride > pad:
            fitting = side + (-travel if travel < 0 else -travel % stride)
            raise InputError(
                f"model {spec.name}: its {kernel} px patches, {stride} px apart, do not cover the image "
                f"size, {side}. Use an image_size that they do, such as {fitting}."
            )


def _check_patches(spec: ModelSpec, img_size: int | Size, patch_size: int | Size) -> None:
    """A patch convolution would silently drop the edge of the image."""
    for side, patch in zip(to_2tuple(img_size), to_2tuple(patch_size), strict=True):
        if patch > 0 and side % patch:
            raise InputError(
                f"model {spec.name}: its {patch} px patch does not divide the image size, {side}. "
                f"Use an image_size that is a multiple of {patch}."
            )
