"""Fit position tables, Fourier filters and a user's own weights to another image size."""

import math
from typing import cast

from torch import Tensor, nn
from torch.nn import functional as F

from dccbench.errors import InputError
from dccbench.models.backbone import MixerNet
from dccbench.models.baselines import pvt
from dccbench.models.baselines.localvit import LocalViT
from dccbench.models.baselines.t2t_vit import T2TViT
from dccbench.models.classifier import Interpolation, Size, resize_table
from dccbench.models.mixers.field import DynamicFilter
from dccbench.models.mixers.fourier import FourierMixer

# With this method, a module of the user's says how the weights in it are resized.
RESIZE_METHOD = "resize_weight"


def fit_to_grid(model: nn.Module, key: str, stored: Tensor, own: Tensor) -> Tensor:
    """Return `stored` in the shape of `own`, or as it is where more than the image size differs."""
    if stored.shape == own.shape or stored.ndim != own.ndim or stored.numel() == 0:
        return stored
    path = key.split(".")
    for depth in reversed(range(len(path))):
        if resize := getattr(module := model.get_submodule(".".join(path[:depth])), RESIZE_METHOD, None):
            resized = resize(name := ".".join(path[depth:]), stored)
            if not isinstance(resized, Tensor) or resized.shape != own.shape:
                raise InputError(
                    f"{type(module).__name__}.{RESIZE_METHOD} must turn {name} from {list(stored.shape)} "
                    f"into a tensor of shape {list(own.shape)}. Mend it, or check that these are its weights."
                )
            return resized
    if stored.shape[2:] != own.shape[2:]:
        return stored
    match model.get_submodule(".".join(path[:-1])), path[-1]:
        case FourierMixer() | DynamicFilter(), "complex_weight":
            return _fit_filter(stored, own)
        case MixerNet() as net, "pos_embed":
            return _fit_table(stored, cast(Size, net.patch_embed.grid_size), 0, "bicubic")
        case LocalViT() as net, "pos_embed":
            return _fit_table(stored, net.grid, 1, "bicubic")
        case pvt.Stage() as stage, "pos_embed":
            return _fit_table(stored, stage.table_grid, stage.class_tokens, "bilinear")
        case T2TViT(), "pos_embed":
            return own  # Frozen sinusoids, which the model has built for its own grid.
    return stored


def _fit_filter(stored: Tensor, own: Tensor) -> Tensor:
    """Resize (H, K, C, 2). Aligning the corners keeps the value at frequency zero."""
    as_map = stored.float().flatten(2).permute(2, 0, 1)[None]
    resized = F.interpolate(as_map, size=own.shape[:2], mode="bicubic", align_corners=True)
    return resized[0].permute(1, 2, 0).reshape(own.shape)


def _fit_table(stored: Tensor, grid: Size, class_tokens: int, mode: Interpolation) -> Tensor:
    # A file does not record its grid, so only a square one can be recovered.
    side = math.isqrt(stored.shape[1] - class_tokens)
    if side == 0 or class_tokens + side * side != stored.shape[1]:
        return stored
    return resize_table(stored.float(), (side, side), grid, mode)
