"""Token mixers and whole networks. Importing this package registers the networks with timm."""

from dccbench.models.create import create_model
from dccbench.models.mixers.fourier import DynamicCircularConv, GlobalFilter

__all__ = ["DynamicCircularConv", "GlobalFilter", "create_model"]
