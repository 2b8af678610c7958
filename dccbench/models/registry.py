"""Build a network from a name or a spec, and register the bundled ones with timm."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import timm
from timm.layers import to_2tuple
from timm.models import PretrainedCfg, register_model
from torch import nn

from dccbench.errors import InputError, one_line, suggest
from dccbench.models.backbone import MixerNet
from dccbench.models.fourier_nets import dccnet, gfnet
from dccbench.spec.model import ModelSpec, load_model
from dccbench.spec.presets import bundled, is_path

# A model file's `architecture` is one of these, or a timm name.
ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {"dccnet": dccnet, "gfnet": gfnet}


def create_model(
    name: str, *, num_classes: int = 1000, img_size: int | tuple[int, int] = 224, **arguments: Any
) -> nn.Module:
    """Build a bundled model, a timm model or a model file's, with fresh weights.

    Further keywords go to the architecture, and take precedence over the model file's.
    """
    spec = resolve_model(str(name), max(to_2tuple(img_size)))
    return build_model(spec, num_classes=num_classes, img_size=img_size, **arguments)


def resolve_model(reference: str, image_size: int) -> ModelSpec:
    if is_path(reference) or reference in bundled("model"):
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
        if spec.architecture in ARCHITECTURES:
            model = ARCHITECTURES[spec.architecture](img_size=img_size, **arguments)
        else:
            model = _build_with_timm(spec.architecture, img_size, arguments)
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"model {spec.name}: {_explain(spec, error)}") from error
    if own_patch_size := getattr(getattr(model, "patch_embed", None), "patch_size", None):
        _check_patches(spec, img_size, own_patch_size)
    return model


def _build_with_timm(name: str, img_size: int | tuple[int, int], arguments: dict[str, Any]) -> nn.Module:
    if not timm.is_model(name):
        fix = suggest(name, [*ARCHITECTURES, *timm.list_models()], "Use a timm name, or see docs/models.md.")
        raise InputError(f"unknown architecture {name!r}. {fix}")
    # Convolutional networks take no size, and some take no drop path: a rate of 0 suits those too.
    optional = {"img_size", *(key for key in ["drop_path_rate"] if not arguments.get(key))}
    arguments = {**arguments, "img_size": img_size}
    while True:
        try:
            return timm.create_model(name, **arguments)
        except TypeError as error:
            refused = _unexpected_keyword(error)
            if refused not in optional or refused not in arguments:
                raise
            del arguments[refused]


def _unexpected_keyword(error: Exception) -> str | None:
    found = re.search(r"unexpected keyword argument '([^']+)'", str(error))
    return found[1] if found else None


def _explain(spec: ModelSpec, error: Exception) -> str:
    if (key := _unexpected_keyword(error)) is None:
        return f"{error}." if type(error) is ValueError else one_line(error)
    builders = (ARCHITECTURES.get(spec.architecture, MixerNet), MixerNet)
    known = {name for builder in builders for name in inspect.signature(builder).parameters} - {key}
    return f"{spec.architecture} has no argument {key!r}. {suggest(key, known, 'Remove it.')}"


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
