"""Load the class or function that a user names, call it, and say where in their code an error arose."""

import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from inspect import Parameter
from typing import Any, cast

from torch import nn

from dccbench.errors import InputError, one_line, suggest
from dccbench.models.custom.imports import (
    PACKAGE_PREFIX,
    import_file,
    importing,
    own_timm_registry,
    package_of,
)
from dccbench.runtime.memory import is_out_of_memory
from dccbench.spec.passed import PASSED_FILE, passed_object
from dccbench.spec.user_code import UserCode

Builder = Callable[..., Any]


class UserCodeError(InputError):
    """The user's code raised this. On another machine it might not, since it may need a GPU."""


def load_builder(code: UserCode) -> Builder:
    if not (source := code.source):
        if code.file == PASSED_FILE:
            raise InputError(f"this run's mixer was passed from Python. Give load_model model={code.name}.")
        raise InputError(
            f"this run's code is in {code.file}. Give its model file with --model, or, if you trust the "
            "run's own copy of that code, --model RUN_FOLDER/mixer."
        )
    with naming_the_line(code):
        if source.pickled:
            return passed_object(source.pickled)
        if code.file in source.files:
            with own_timm_registry(code.sha256):
                module = import_file(code.file, source, code.sha256)
        else:
            with importing():
                module = importlib.import_module(code.file)
    if not callable(builder := getattr(module, code.name, None)):
        fix = suggest(code.name, vars(module), "Name a class or a function after the colon.")
        raise InputError(f"{code.file} defines no {code.name!r}. {fix}")
    return cast(Builder, builder)


def call_builder(code: UserCode, advice: str, /, *positional: Any, **keywords: Any) -> nn.Module:
    """`advice` is for a builder that does not take these arguments."""
    builder = load_builder(code)
    try:
        inspect.signature(builder).bind(*positional, **keywords)
    except TypeError as error:
        raise InputError(f"{code.name}: {error}. {advice}") from None
    is_from_files = code.source and code.file in code.source.files
    with naming_the_line(code), own_timm_registry(code.sha256) if is_from_files else nullcontext():
        built = builder(*positional, **keywords)
    if not isinstance(built, nn.Module):
        raise InputError(f"{code.name} gives a {type(built).__name__}. Make it an nn.Module.")
    return built


def signatures(builder: Builder) -> Iterator[list[Parameter]]:
    """Yield its parameters, then those of each base class that *args or **kwargs may be handed to."""
    if inspect.getattr_static(builder, "__init__") is nn.Module.__init__:
        yield []  # it names *args and **kwargs only to refuse them
        return
    bases = [base for base in getattr(builder, "__mro__", ())[1:] if base not in nn.Module.__mro__]
    for each in (builder, *(base for base in bases if issubclass(base, nn.Module))):
        yield (parameters := [*inspect.signature(each).parameters.values()])
        if not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            return


def keywords_of(builder: Builder) -> dict[str, Parameter]:
    parameters = (p for signature in reversed([*signatures(builder)]) for p in signature)
    return {p.name: p for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}


def expects(parameter: Parameter | None, *kinds: type) -> bool:
    """Whether its default or its annotation is of one of these types."""
    names = [kind.__name__ for kind in kinds]
    return parameter is not None and (
        isinstance(parameter.default, kinds) or parameter.annotation in (*kinds, *names)
    )


@contextmanager
def naming_the_line(code: UserCode | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not code or isinstance(error, InputError) or is_out_of_memory(error):
            raise
        places = [
            f"{frame.filename.partition('/')[2]}, line {frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename.startswith(PACKAGE_PREFIX)
        ]
        cause = one_line(error).replace(f"{package_of(code.sha256)}.", "")
        raise UserCodeError(f"{places[-1] if places else code.name}: {cause}") from error
