"""Build a user's token mixer as its constructor asks, and give it tokens in the layout that it takes."""

import inspect
import re
from contextlib import suppress
from inspect import Parameter

import torch
from torch import Tensor, nn

from dccbench.errors import InputError
from dccbench.models.classifier import Size
from dccbench.models.custom.builder import (
    Builder,
    call_builder,
    expects,
    load_builder,
    naming_the_line,
    signatures,
)
from dccbench.spec.user_code import Layout, UserCode

SHAPES: dict[Layout, str] = {"nchw": "(B, C, H, W)", "nlc": "(B, N, C)"}
_HOW_IT_IS_BUILT = (
    "A mixer is given its width, grid and layer_index if it names them, and its model file's mixer_arguments."
)
# A layer's own settings. PyTorch takes a pair for many of them, and any value for a flag.
_A_SETTING = re.compile(
    r"^ks?$|kernel|win|pool|patch|stride|pad|dilat|head|ratio|bias|drop|^(use|is)_"
    r"|shift|radius|causal|gated|^num_tokens$"
)
_A_GRID = re.compile(r"grid|resolution|^hw$|^(input|feat|feature|spatial|map)_(size|shape)$")


def build_custom_mixer(code: UserCode, dim: int, grid: Size, layer_index: int) -> nn.Module:
    builder = load_builder(code)
    if [*inspect.signature(builder).parameters][:1] == ["num_classes"]:
        raise InputError(f"{code.name} builds a whole network. Name it in a model file, as the architecture.")
    offered = {"dim": dim, "grid": grid, "layer_index": layer_index}
    by_place, named = _asked_for(builder, code)
    keywords = {name: offered[name] for name in offered if name in named and name not in by_place}
    mixer = call_builder(code, _HOW_IT_IS_BUILT, *map(offered.get, by_place), **keywords | code.arguments)
    return mixer if code.layout in (None, "nhwc") else InLayout(mixer, code.layout)


def _asked_for(builder: Builder, code: UserCode) -> tuple[list[str], set[str]]:
    """Return what it takes by position, and the names that it takes. One with *args asks as its base does."""
    named: set[str] = set()
    for parameters in signatures(builder):
        named |= {p.name for p in parameters}
        if all(p.kind != p.VAR_POSITIONAL for p in parameters[:2]):
            break
    else:
        return ["dim", "grid"], named
    placed = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if not placed or not _is_the_width(placed[0].name):
        # MetaFormer's Pooling(pool_size=3, **kwargs) is given its width by name.
        return [], named | {"dim" for p in parameters if p.kind == p.VAR_KEYWORD}
    takes_grid = placed[1:] and placed[1].name not in code.arguments and _is_the_grid(placed[1], named)
    return ["dim", "grid"] if takes_grid else ["dim"], named


def _is_the_width(first: str) -> bool:
    return "dim" in first or not (first in ("grid", "layer_index") or _A_SETTING.search(first))


def _is_the_grid(second: Parameter, named: set[str]) -> bool:
    """Its name says so, or else it has no value of its own and is plainly nothing else."""
    if "grid" in named or second.name == "layer_index" or expects(second, int, float, bool):
        return second.name == "grid"
    return bool(_A_GRID.search(second.name)) or (
        second.default is second.empty and not _A_SETTING.search(second.name)
    )


class InLayout(nn.Module):
    """Maps (B, H, W, C) to the same shape, through a mixer that takes (B, C, H, W) or (B, H·W, C)."""

    def __init__(self, inner: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.inner, self.layout = inner, layout
        # PVT and its successors are called as mixer(x, H, W).
        names = [name.lower() for name in inspect.signature(inner.forward).parameters]
        self.takes_sides = names[1:3] == ["h", "w"]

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
        with naming_the_line(code), torch.no_grad():
            mixer.eval()
            mixed = mixer(tokens)
    except Exception as error:
        if type(error) is InputError:  # for its shape, and on any device
            raise
        if not code.layout and (layout := _layout_that_runs(mixer, tokens)):
            raise InputError(
                f"{code.name} fails on (B, H, W, C): {str(error).removesuffix('.')}. If it is written for "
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
