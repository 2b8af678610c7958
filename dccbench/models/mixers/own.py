"""A researcher's own token mixer: load it, build it, and say where in its code an error arose."""

import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from dccbench.errors import InputError, one_line, suggest
from dccbench.models.backbone import MixerFactory
from dccbench.models.classifier import Size
from dccbench.models.mixers.imports import PACKAGE_PREFIX, import_file, importing
from dccbench.runtime.memory import is_out_of_memory
from dccbench.spec.files import read_text
from dccbench.spec.mixer import MixerSpec, same_code
from dccbench.spec.passed import PASSED_FILE, passed_object


class MixerError(InputError):
    """The user's code raised this. On another machine it might not, since it may need a GPU."""


def own_factory(spec: MixerSpec) -> MixerFactory:
    named = _load(spec)
    signature = inspect.signature(named)

    def factory(dim: int, grid: Size, layer_index: int = 0) -> nn.Module:
        asked = {"layer_index": layer_index} if "layer_index" in signature.parameters else {}
        try:
            bound = signature.bind(dim, grid, **asked | spec.arguments)
        except TypeError as error:
            raise InputError(
                f"{spec.name}: {error}. A mixer is given dim and grid, layer_index if it takes that, "
                "and its model file's mixer_arguments."
            ) from None
        with naming_the_line(spec):
            built = named(*bound.args, **bound.kwargs)
        if not isinstance(built, nn.Module):
            raise InputError(f"{spec.name}(dim, grid) gives a {type(built).__name__}. Make it an nn.Module.")
        return built

    return factory


def tried_once(factory: MixerFactory) -> MixerFactory:
    """A first call lets lazy layers make their weights. A mixer that fails it may yet run on a GPU."""

    def tried(dim: int, grid: Size, layer_index: int) -> nn.Module:
        built = cast(nn.Module, factory(dim, grid, layer_index))
        tokens = mixed = torch.zeros(2, *grid, dim)
        with suppress(Exception), torch.no_grad():
            mixed = built.eval()(tokens)
        check_shape(built, tokens, mixed)
        return built.train()

    return tried


def check_shape(mixer: nn.Module, tokens: Tensor, mixed: object) -> None:
    """The residual sum would broadcast some wrong shapes without a word."""
    if not isinstance(mixed, Tensor) or mixed.shape != tokens.shape:
        found = tuple(mixed.shape) if isinstance(mixed, Tensor) else f"a {type(mixed).__name__}"
        raise InputError(
            f"{type(mixer).__name__} maps {tuple(tokens.shape)} to {found}. "
            "A mixer returns its input's shape, (B, H, W, C)."
        )


@contextmanager
def naming_the_line(spec: MixerSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        places = [
            f"{frame.filename.partition('/')[2]}, line {frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename.startswith(PACKAGE_PREFIX)
        ]
        cause = one_line(error).replace(f"{PACKAGE_PREFIX}{spec.sha256[:16]}.", "")
        raise MixerError(f"{places[-1] if places else spec.name}: {cause}") from error


def _load(spec: MixerSpec) -> Callable[..., Any]:
    if not (code := spec.code):
        if spec.file == PASSED_FILE:
            raise InputError(f"this run's mixer was passed from Python. Give load_model model={spec.name}.")
        raise InputError(
            f"this run's mixer is in {spec.file}. Give its model file with --model, or, if you trust the "
            "run's own copy of that code, --model RUN_FOLDER/mixer."
        )
    with naming_the_line(spec):
        if code.pickled:
            return passed_object(code.pickled)
        if spec.file in code.files:
            module = import_file(spec.file, code, spec.sha256)
        else:
            with importing():
                module = importlib.import_module(spec.file)
            if not same_code(dict.fromkeys(code.files, read_text(Path(module.__file__ or ""))), code.files):
                raise InputError(f"the installed {spec.file} has changed since. Install that version again.")
    if not callable(named := getattr(module, spec.name, None)):
        fix = suggest(spec.name, vars(module), "Name the mixer's class after the colon.")
        raise InputError(f"{spec.file} defines no {spec.name!r}. {fix}")
    return cast(Callable[..., Any], named)
