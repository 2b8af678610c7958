"""Build networks without drawing their weights, which is most of the cost where only shapes matter."""

from contextlib import contextmanager
from unittest import mock

import torch
from timm.layers import weight_init


def _zeros(tensor, *arguments, **keywords):
    return tensor if tensor.is_meta else torch.nn.init.zeros_(tensor)


@contextmanager
def undrawn():
    draws = dict.fromkeys(["kaiming_uniform_", "normal_", "trunc_normal_", "uniform_"], _zeros)
    with (
        mock.patch.multiple(torch.nn.init, **draws),
        mock.patch.object(weight_init, "_trunc_normal_", _zeros),
    ):
        yield
