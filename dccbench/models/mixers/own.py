"""A researcher's token mixer, loaded from the one Python file that a model file names."""

import inspect
import sys
import traceback
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn

from dccbench.errors import InputError, one_line, suggest
from dccbench.models.backbone import MixerFactory, mixer_at
from dccbench.models.classifier import Size
from dccbench.spec.mixer import MixerSpec


class MixerError(InputError):
    """The user's code raised this. On another machine it might not: it may need a GPU."""


def own_factory(spec: MixerSpec) -> MixerFactory:
    module = _load(spec)
    if not callable(named := getattr(module, spec.name, None)):
        fix = suggest(spec.name, vars(module), "Name the mixer's class after the colon.")
        raise InputError(f"{spec.file} defines no {spec.name!r}. {fix}")

    def with_arguments(*given: Any, **index: int) -> nn.Module:
        built: nn.Module = named(*given, **index | spec.arguments)
        return built

    with_arguments.__signature__ = inspect.signature(named)  # type: ignore[attr-defined]

    def factory(dim: int, grid: Size, layer_index: int = 0) -> nn.Module:
        try:
            built = mixer_at(with_arguments, dim, grid, layer_index)
        except Exception as error:
            raise MixerError(f"{_where(spec, error)}: {spec.name}(dim, grid): {one_line(error)}") from error
        if not isinstance(built, nn.Module):
            raise InputError(f"{spec.file}: {spec.name}(dim, grid) must give an nn.Module.")
        return built

    return factory


def tried_once(factory: MixerFactory, spec: MixerSpec) -> MixerFactory:
    def tried(dim: int, grid: Size, layer_index: int) -> nn.Module:
        built = cast(nn.Module, factory(dim, grid, layer_index))
        tokens = torch.zeros(2, *grid, dim)
        try:
            with torch.no_grad():
                shape = built.eval()(tokens).shape
        except Exception as error:
            raise MixerError(f"{_where(spec, error)}: {spec.name}(dim, grid): {one_line(error)}") from error
        # The residual sum would broadcast some wrong shapes without a word.
        if shape != tokens.shape:
            raise InputError(
                f"{spec.file}: {spec.name} maps {tuple(tokens.shape)} to {tuple(shape)}. "
                "A mixer returns its input's shape, (B, H, W, C)."
            )
        return built.train()

    return tried


def _load(spec: MixerSpec) -> ModuleType:
    name = f"dccbench_mixer_{spec.sha256[:16]}"
    if spec.source is None:
        raise InputError(f"this run's mixer is in {spec.file}. Give its model file with --model.")
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = spec.file
        try:
            exec(compile(spec.source, spec.file, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise InputError(f"{_where(spec, error)}: {one_line(error)}") from error
    return sys.modules[name]


def _where(spec: MixerSpec, error: Exception) -> str:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.file
    ]
    return f"{spec.file}, line {lines[-1]}" if lines else spec.file
