"""Build a user's token mixer as its constructor asks, and give it tokens in the layout that it takes."""

import inspect
import re
from contextlib import suppress
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from dccbench.errors import InputError, one_line
from dccbench.models.classifier import Size
from dccbench.models.custom.builder import Builder, call_builder, load_builder, signatures
from dccbench.spec.user_code import Layout, UserCode

SHAPES: dict[Layout, str] = {"nchw": "(B, C, H, W)", "nlc": "(B, N, C)"}
_HOW_IT_IS_BUILT = (
    "A mixer is given its width, grid and layer_index if it names them, and its model file's mixer_arguments."
)
# A layer's own settings. PyTorch takes a pair for many of them, and any value for a flag.
_NOT_A_GRID = re.compile(r"^ks?$|kernel|win|pool|patch|stride|pad|dilat|head|ratio|bias|drop|^(use|is)_")


def build_custom_mixer(code: UserCode, dim: int, grid: Size, layer_index: int) -> nn.Module:
    builder = load_builder(code)
    if [*inspect.signature(builder).parameters][:1] == ["num_classes"]:
        raise InputError(f"{code.name} builds a whole network. Name it in a model file, as the architecture.")
    positional, keywords = _asked_for(builder, code, dim, grid, layer_index)
    mixer = call_builder(code, _HOW_IT_IS_BUILT, *positional, **keywords | code.arguments)
    return mixer if code.layout in (None, "nhwc") else InLayout(mixer, code.layout)


def _asked_for(
    builder: Builder, code: UserCode, dim: int, grid: Size, layer_index: int
) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional arguments and the keywords. A constructor that only has *args is its base's."""
    spelt_out = (each for each in signatures(builder) if all(p.kind != p.VAR_POSITIONAL for p in each[:2]))
    if (parameters := next(spelt_out, None)) is None:
        return [dim, grid], {}
    offered = {"grid": grid, "layer_index": layer_index}
    keywords = {p.name: offered[p.name] for p in parameters[1:] if p.name in offered}
    if len(parameters) > 1 and _stands_for_the_grid(second := parameters[1], code, keywords):
        return [dim, grid], {key: value for key, value in keywords.items() if key != second.name}
    return [dim], keywords


def _stands_for_the_grid(second: Parameter, code: UserCode, keywords: dict[str, Any]) -> bool:
    """Under another name, it must have no value of its own, and be plainly nothing else."""
    if (
        second.kind not in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
        or second.name in code.arguments
    ):
        return False
    if "grid" in keywords or second.name in keywords:
        return second.name == "grid"
    is_scalar = second.annotation in (int, float, bool, "int", "float", "bool")
    is_setting = "grid" not in second.name and _NOT_A_GRID.search(second.name)
    return second.default is second.empty and not is_scalar and not is_setting


class InLayout(nn.Module):
    """Maps (B, H, W, C) to the same shape, through a mixer that takes (B, C, H, W) or (B, H·W, C)."""

    def __init__(self, inner: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.inner, self.layout = inner, layout
        # PVT and its successors are called as mixer(x, H, W).
        self.takes_sides = [name.lower() for name in inspect.signature(inner.forward).parameters][1:3] == [
            "h",
            "w",
        ]

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(1, 2) if self.layout == "nlc" else x.permute(0, 3, 1, 2).contiguous()
        mixed: Tensor = self.inner(tokens, *x.shape[1:3]) if self.takes_sides else self.inner(tokens)
        check_shape(self.inner, tokens, mixed)
        return mixed.reshape(x.shape) if self.layout == "nlc" else mixed.permute(0, 2, 3, 1)


def try_once(mixer: nn.Module, code: UserCode, dim: int, grid: Size) -> None:
    """A first call lets lazy layers make their weights. A mixer that fails it may yet run on a GPU."""
    tokens = mixed = torch.zeros(2, *grid, dim)
    # eval() and train() are not chained, since a mixer's own train() may return nothing.
    try:
        mixer.eval()
        with torch.no_grad():
            mixed = mixer(tokens)
    except InputError:
        raise
    except Exception as error:
        if not code.layout and (layout := _layout_that_runs(mixer, tokens)):
            raise InputError(
                f"{code.name} fails on (B, H, W, C), with {one_line(error)}. If it is written for "
                f'{SHAPES[layout]}, state mixer_layout = "{layout}" in a model file.'
            ) from error
    check_shape(mixer, tokens, mixed)
    mixer.train()


def _layout_that_runs(mixer: nn.Module, tokens: Tensor) -> Layout | None:
    for layout in SHAPES:
        with suppress(Exception), torch.no_grad():
            InLayout(mixer, layout)(tokens)
            return layout
    return None


def check_shape(mixer: nn.Module, tokens: Tensor, mixed: object) -> None:
    """The residual sum would broadcast some wrong shapes without a word."""
    if not isinstance(mixed, Tensor) or mixed.shape != tokens.shape:
        found = tuple(mixed.shape) if isinstance(mixed, Tensor) else f"a {type(mixed).__name__}"
        raise InputError(
            f"{type(mixer).__name__} maps {tuple(tokens.shape)} to {found}. "
            "A mixer returns its input's shape: (B, H, W, C), unless its model file gives a mixer_layout."
        )
