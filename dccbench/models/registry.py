"""Build a network from a name or a spec, and register the bundled ones with timm."""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import timm
import torch
from timm.layers import to_2tuple
from timm.models import PretrainedCfg, build_model_with_cfg, register_model
from torch import nn

from dccbench.errors import InputError, one_line, suggest
from dccbench.models.backbone import MixerNet
from dccbench.models.baselines.localvit import LocalViT
from dccbench.models.baselines.pvt import PVT
from dccbench.models.baselines.t2t_vit import T2TViT
from dccbench.models.baselines.vitae import ViTAE
from dccbench.models.mixers.own import MixerError, tried_once
from dccbench.models.mixers.registry import MIXERS, mixer_factory, mixer_keywords
from dccbench.models.weights import build_with_checkpoint
from dccbench.records.mixer_copy import MIXER_COPY, kept_model
from dccbench.spec.model import IMAGENET_CLASSES, ModelSpec, is_lone_mixer, load_model
from dccbench.spec.passed import as_reference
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
# As many as timm's ViT gives with `features_only`.
FEATURE_BLOCKS = 3

Creator = TypeVar("Creator", bound=Callable[..., nn.Module])


def _with_features_only(create: Creator) -> Creator:
    """Take timm's keywords for our backbone. Its head and last blocks go only once a checkpoint is loaded."""

    @wraps(create)
    def create_or_cut(name: str, **arguments: Any) -> nn.Module:
        spec = resolve_model(str(as_reference(name)), max(to_2tuple(arguments.get("img_size") or 224)))
        if not spec.has_shared_backbone:
            return create(name, **arguments)
        features_only, out_indices = arguments.pop("features_only", False), arguments.pop("out_indices", None)
        model = cast(MixerNet, create(name, **arguments))
        if not features_only:
            return model
        if out_indices is None:
            out_indices = min(FEATURE_BLOCKS, len(model.blocks))
        # This is timm's only public way to its feature wrapper.
        return build_model_with_cfg(
            lambda **_: model,
            spec.name,
            pretrained=False,
            pretrained_cfg={"input_size": (model.patch_embed.proj.in_channels, *model.img_size)},
            feature_cfg={"feature_cls": "getter", "out_indices": out_indices},
            features_only=True,
        )

    return cast(Creator, create_or_cut)


@_with_features_only
def create_model(
    name: str,
    *,
    num_classes: int | None = None,
    img_size: int | tuple[int, int] | None = None,
    checkpoint: str | Path | None = None,
    weights: str | None = None,
    **arguments: Any,
) -> nn.Module:
    """Build a bundled model, a timm model or a model file's, with fresh weights or a checkpoint's.

    `num_classes` defaults to the checkpoint's count, or else 1000. Another count gets a fresh head.
    `img_size` defaults to 224, whatever size the checkpoint was trained at.
    `weights` names the set to take from a checkpoint that holds several, such as "model_ema".
    Further keywords go to the architecture, and take precedence over the model file's.
    """
    size = 224 if img_size is None else img_size
    spec = resolve_model(str(as_reference(name)), max(to_2tuple(size)))
    build = functools.partial(build_model, spec, img_size=size, **arguments)
    if checkpoint is None:
        return build(num_classes=IMAGENET_CLASSES if num_classes is None else num_classes)
    model, loaded = build_with_checkpoint(build, spec, checkpoint, num_classes, weights, arguments)
    if loaded.resized and img_size is None:
        warnings.warn(
            f"{checkpoint} was trained at another size, and has been resized to {size} px. Give img_size, "
            "or use dccbench.load_model(RUN_FOLDER), which keeps a run's size and preprocessing.",
            stacklevel=3,
        )
    return model


def resolve_model(reference: str, image_size: int) -> ModelSpec:
    if (path := Path(reference).expanduser()).name == MIXER_COPY and path.is_dir():
        return kept_model(path)
    if is_path(reference) or is_lone_mixer(reference) or reference in bundled("model"):
        return load_model(reference, image_size)
    if timm.is_model(reference):
        return ModelSpec(name=reference, label=reference, architecture=reference)
    among_timm = suggest(reference, timm.list_models(), "`dccbench list` shows the bundled models.")
    raise InputError(f"unknown model {reference!r}. {suggest(reference, bundled('model'), among_timm)}")


def build_model(
    spec: ModelSpec, *, num_classes: int, img_size: int | tuple[int, int], **arguments: Any
) -> nn.Module:
    arguments = {**spec.arguments, **arguments, "num_classes": num_classes}
    if isinstance(patch_size := arguments.get("patch_size"), int):
        _check_patches(spec, img_size, patch_size)
    try:
        if is_written_here(spec):
            model = _build_here(spec, {"img_size": img_size, **arguments})
        else:
            model = _build_with_timm(spec.architecture, img_size, arguments)
    except MixerError:
        raise
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        problem = f"{error}." if type(error) is ValueError else one_line(error)
        raise InputError(f"model {spec.name}: {problem}") from error
    for name in PATCH_LAYERS:
        _check_patch_layer(spec, img_size, getattr(model, name, None))
    return model


def is_written_here(spec: ModelSpec) -> bool:
    return spec.has_shared_backbone or spec.architecture in BASELINES


def _build_here(spec: ModelSpec, arguments: dict[str, Any]) -> nn.Module:
    if not spec.has_shared_backbone:
        _check_known(spec, arguments, _keywords(BASELINES[spec.architecture]))
        return BASELINES[spec.architecture](**arguments)
    of_backbone = _keywords(MixerNet) - {"mixer"}
    _check_known(spec, arguments, of_backbone | mixer_keywords(spec))
    factory = mixer_factory(spec, **arguments)
    backbone: dict[str, Any] = {"residuals": 1 if spec.architecture == "gfnet" else 2}
    backbone |= {key: value for key, value in arguments.items() if key in of_backbone}
    return MixerNet(tried_once(factory) if spec.mixer else factory, **backbone)


def _check_known(spec: ModelSpec, arguments: dict[str, Any], known: set[str]) -> None:
    if unknown := [key for key in arguments if key not in known]:
        raise _no_such_argument(spec.architecture, unknown[0], known)


def _build_with_timm(name: str, img_size: int | tuple[int, int], arguments: dict[str, Any]) -> nn.Module:
    if not timm.is_model(name):
        names = [*MIXERS, *BASELINES, *timm.list_models()]
        fix = suggest(name, names, "Use a timm name, or see docs/models.md.")
        raise InputError(f"unknown architecture {name!r}. {fix}")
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
    return _keywords(timm.create_model, *classes) | {"features_only", "out_indices"}


def _keywords(*builders: Callable[..., object]) -> set[str]:
    parameters = (p for builder in builders for p in inspect.signature(builder).parameters.values())
    return {p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}


def _no_such_argument(architecture: str, key: str, known: set[str]) -> InputError:
    if key == "drop_path_rate":
        return InputError(f"{architecture} has no drop path. Use --set drop_path=0, or leave this model out.")
    return InputError(f"{architecture} has no argument {key!r}. {suggest(key, known, 'Remove it.')}")


def _check_patch_layer(spec: ModelSpec, img_size: int | tuple[int, int], layer: nn.Module | None) -> None:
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


def _check_patches(
    spec: ModelSpec, img_size: int | tuple[int, int], patch_size: int | tuple[int, int]
) -> None:
    """A patch convolution would silently drop the edge of the image."""
    for side, patch in zip(to_2tuple(img_size), to_2tuple(patch_size), strict=True):
        if patch > 0 and side % patch:
            raise InputError(
                f"model {spec.name}: its {patch} px patch does not divide the image size, {side}. "
                f"Use an image_size that is a multiple of {patch}."
            )


def _register_with_timm(name: str) -> None:
    def entry_point(
        pretrained: bool = False,
        pretrained_cfg: object = None,
        pretrained_cfg_overlay: object = None,
        cache_dir: object = None,
        **arguments: Any,
    ) -> nn.Module:
        if pretrained:
            raise InputError(f"{name} has no pretrained weights to download.")
        model = create_model(name, **arguments)
        input_size = (arguments.get("in_chans", 3), *to_2tuple(arguments.get("img_size", 224)))
        # timm's data pipeline reads its preprocessing from here.
        config = PretrainedCfg(architecture=name, input_size=input_size, fixed_input_size=True)
        vars(model).update(pretrained_cfg=config.to_dict(), default_cfg=config.to_dict())
        return model

    entry_point.__name__ = name
    register_model(entry_point)


for _name in bundled("model"):
    _register_with_timm(_name)
