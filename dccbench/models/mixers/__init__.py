"""Token mixers, ours and users'. Each maps (B, H, W, C) to the same shape."""

# A layer that the first release pickled names its class here.
from dccbench.models.mixers.fourier import DynamicCircularConv, GlobalFilter

__all__ = ["DynamicCircularConv", "GlobalFilter"]
