"""`create_model`, and the bundled models' entry points in timm."""

import functools
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from timm.layers import to_2tuple
from timm.models import PretrainedCfg, build_model_with_cfg, register_model
from torch import nn

from dccbench.errors import InputError
from dccbench.models.backbone import MixerNet
from dccbench.models.passed import as_reference
from dccbench.models.registry import build_model, resolve_model
from dccbench.models.weights import build_with_checkpoint
from dccbench.spec.model import IMAGENET_CLASSES, ModelSpec
from dccbench.spec.presets import bundled

# As many as timm's ViT gives with `features_only`.
FEATURE_BLOCKS = 3

Creator = TypeVar("Creator", bound=Callable[..., nn.Module])


def _resolve(model: Any, size: int | tuple[int, int]) -> ModelSpec:
    return resolve_model(as_reference(model) if callable(model) else str(model), max(to_2tuple(size)))


def _with_features_only(create: Creator) -> Creator:
    """Take timm's keywords for our backbone. Its head and last blocks go only once a checkpoint is loaded."""

    @wraps(create)
    def create_or_cut(name: str, **arguments: Any) -> nn.Module:
        spec = _resolve(name, arguments.get("img_size") or 224)
        if not spec.has_shared_backbone:
            return create(name, **arguments)
        features_only, out_indices = arguments.pop("features_only", False), arguments.pop("out_indices", None)
        model = cast(MixerNet, create(name, **arguments))
        if not features_only:
            return model
        if out_indices is None:
            stage_ends = [*{stage: index for index, stage in enumerate(model.stage_of)}.values()]
            out_indices = stage_ends if len(stage_ends) > 1 else min(FEATURE_BLOCKS, len(model.blocks))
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
    spec = _resolve(name, size)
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
