"""DCCNet and GFNet: the shared backbone around each Fourier mixer."""

from functools import partial
from typing import Any

from dccbench.kernels.choice import Backend
from dccbench.models.backbone import MixerNet
from dccbench.models.mixers.fourier import DynamicCircularConv, Gate, GlobalFilter, Squeeze


def dccnet(
    *,
    reduction: int = 16,
    gate: Gate = "alpha",
    squeeze: Squeeze = "spectrum",
    backend: Backend = "auto",
    **backbone: Any,
) -> MixerNet:
    mixer = partial(DynamicCircularConv, reduction=reduction, gate=gate, squeeze=squeeze, backend=backend)
    return MixerNet(mixer, **backbone)


def gfnet(*, residuals: int = 1, backend: Backend = "auto", **backbone: Any) -> MixerNet:
    return MixerNet(partial(GlobalFilter, backend=backend), residuals=residuals, **backbone)


def no_mixer(**backbone: Any) -> MixerNet:
    """The control: tokens meet only in the final mean."""
    return MixerNet(lambda dim, grid: None, **backbone)
