"""The counter's MACs in closed form, since tracing the largest sizes would take minutes and gigabytes.

docs/costs.md gives the rules, and a test holds these formulas to the counter.
"""

import math

from dccbench.records.scaling import Mixer, Network, Scope

_COMPLEX_PRODUCT = 4
_LAYER_NORM = 5
_COLOURS = 3


def count_macs(mixer: Mixer, scope: Scope, side: int, network: Network) -> int:
    """For a forward pass of one image of side × side tokens."""
    mixing = _mixer_macs(mixer, side, network)
    if scope == "mixer":
        return mixing
    elements = side**2 * network.width
    block = mixing + 2 * elements * (_LAYER_NORM + network.mlp_ratio * network.width)
    embedding = elements * _COLOURS * network.patch_size**2
    head = elements * _LAYER_NORM + network.width * network.classes
    return embedding + network.depth * block + head


def _mixer_macs(mixer: Mixer, side: int, network: Network) -> int:
    tokens, width = side**2, network.width
    if mixer in ("attention", "attention_naive"):
        return 4 * tokens * width**2 + 2 * tokens**2 * width
    spectrum_product = _COMPLEX_PRODUCT * side * (side // 2 + 1) * width
    global_filter = 2 * round(width * tokens * math.log2(tokens)) + spectrum_product
    if mixer == "global_filter":
        return global_filter
    gate = 2 * side * width + 2 * _COMPLEX_PRODUCT * width * (width // network.reduction)
    return global_filter + gate + spectrum_product
