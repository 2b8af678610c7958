"""`create_model`, and the bundled models' entry points in timm."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from timm.layers import to_2tuple
from timm.models import PretrainedCfg, build_model_with_cfg, register_model
from torch import nn

from dccbench.errors import InputError
from dccbench.models.backbone import Indices, MixerNet
from dccbench.models.passed import as_reference
from dccbench.models.registry import build_model, resolve_model
from dccbench.models.weights import build_with_checkpoint
from dccbench.spec.model import IMAGENET_CLASSES
from dccbench.spec.presets import bundled

# As many as timm's ViT gives with `features_only`.
FEATURE_BLOCKS = 3


def create_model(
    name: str | Path | Callable[..., nn.Module],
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
    spec = resolve_model(as_reference(name) if callable(name) else str(name), max(to_2tuple(size)))
    # timm's networks take these two themselves.
    features_only = spec.has_shared_backbone and arguments.pop("features_only", False)
    out_indices = arguments.pop("out_indices", None) if spec.has_shared_backbone else None
    build = functools.partial(build_model, spec, img_size=size, **arguments)
    if checkpoint is None:
        model = build(num_classes=IMAGENET_CLASSES if num_classes is None else num_classes)
    else:
        model, loaded = build_with_checkpoint(build, spec, checkpoint, num_classes, weights, arguments)
        if loaded.resized and img_size is None:
            warnings.warn(
                f"{checkpoint} was trained at another size, and has been resized to {size} px. Give "
                "img_size, or use dccbench.load_model(RUN_FOLDER), which keeps a run's size.",
                stacklevel=2,
            )
    return _feature_extractor(cast(MixerNet, model), spec.name, out_indices) if features_only else model


def _feature_extractor(model: MixerNet, name: str, out_indices: Indices | None) -> nn.Module:
    """By default it gives the end of each of a pyramid's stages, or a flat network's last blocks."""
    if out_indices is None:
        stage_ends = [*{stage: index for index, stage in enumerate(model.stage_of)}.values()]
        out_indices = stage_ends if len(stage_ends) > 1 else min(FEATURE_BLOCKS, len(model.blocks))
    # This is timm's only public way to its feature wrapper.
    return build_model_with_cfg(
        lambda **_: model,
        name,
        pretrained=False,
        pretrained_cfg={"input_size": (model.patch_embed.proj.in_channels, *model.img_size)},
        feature_cfg={"feature_cls": "getter", "out_indices": out_indices},
        features_only=True,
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
