"""Build a user's whole network, with the little that the rest of the package expects of one."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from timm.layers import to_2tuple
from torch import nn

from dccbench.errors import InputError
from dccbench.models.custom.builder import call_builder, keywords_of, load_builder
from dccbench.spec.user_code import UserCode

_HOW_IT_IS_BUILT = "A network is given num_classes, img_size and its model file's arguments, all by name."


def build_custom_network(
    code: UserCode, /, *, img_size: int | tuple[int, int], drop_path_rate: float = 0.0, **arguments: Any
) -> nn.Module:
    builder = load_builder(code)
    named = keywords_of(builder)
    takes_any = any(p.kind == p.VAR_KEYWORD for p in inspect.signature(builder).parameters.values())
    if "img_size" in named or takes_any:
        arguments["img_size"] = img_size
    # Even a rate of 0 is passed, since regularisation is the suite's to set.
    if "drop_path_rate" in named or (takes_any and drop_path_rate):
        arguments["drop_path_rate"] = drop_path_rate
    elif drop_path_rate:
        raise no_drop_path(code.name)
    network = call_builder(code, _HOW_IT_IS_BUILT, **arguments)
    vars(network)["num_classes"] = arguments["num_classes"]
    if type(network).train is not nn.Module.train:
        vars(network)["train"] = partial(_train_and_return, network)
    if any(map(nn.parameter.is_lazy, network.parameters())):
        with suppress(Exception), torch.no_grad():  # the checks say why it fails
            network.eval()(torch.zeros(2, 3, *to_2tuple(img_size)))
    return network.train()


def no_drop_path(name: str) -> InputError:
    return InputError(
        f"{name} has no drop path (drop_path_rate). Use --set drop_path=0, or leave this model out."
    )


def _train_and_return(network: nn.Module, mode: bool = True) -> nn.Module:
    """Callers chain train() and eval(), and an override, such as LeViT's, may return nothing."""
    type(network).train(network, mode)
    return network
