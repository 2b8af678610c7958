"""Token mixers and whole networks. Importing this package registers the networks with timm."""

from dccbench.models.mixers.fourier import DynamicCircularConv, GlobalFilter
from dccbench.models.registry import create_model

__all__ = ["DynamicCircularConv", "GlobalFilter", "create_model"]
