"""A mixer that a Python caller passes as a class, which may exist only in a notebook or a script."""

import ast
import dis
import hashlib
import inspect
import io
import linecache
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from dccbench.errors import InputError, one_line
from dccbench.spec.user_code import SourceFiles, UserCode, is_installed

PASSED_FILE = "<passed from Python>"
# Those passed in this process, by the text that stands for each wherever a model is named.
PASSED: dict[str, UserCode] = {}
_BOOKKEEPING = {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"}


def computes_alike(first: Callable[..., Any], second: Callable[..., Any]) -> bool:
    try:
        return _Description(first).sha256 == _Description(second).sha256
    except Exception:  # it uses something that cannot be pickled, such as a Triton kernel
        return _settings(first) == _settings(second)


def _settings(builder: Callable[..., Any]) -> list[dict[str, object]]:
    """Return the plain values in a class, its bases and its module."""
    scopes = (*getattr(builder, "__mro__", ()), sys.modules[builder.__module__])
    plain = (int, float, str, tuple, type(None))
    return [
        {
            name: repr(value)
            for name, value in vars(scope).items()
            if isinstance(value, plain) and "__" not in name
        }
        for scope in scopes
    ]


@cache
def passed_object(pickled: bytes) -> Callable[..., Any]:
    """Always a copy. Running the caller's own could fill a cache in it, and so change its hash."""
    copy: Callable[..., Any] = cloudpickle.loads(pickled)
    return copy


def capture(mixer: Callable[..., Any], name: str) -> str:
    """Keep a copy in PASSED, and return the text that stands for it."""
    try:
        described = _Description(mixer)
        with ExitStack() as undo:
            # A job may not be able to import the caller's modules, and they may have changed by then.
            for module in {module_name(each) for each in described.own} & sys.modules.keys():
                cloudpickle.register_pickle_by_value(sys.modules[module])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[module])
            _Copier(pickled := io.BytesIO()).dump(mixer)
    except Exception as error:
        raise InputError(
            f"{name} cannot be handed to another process ({one_line(error)}). Define it in a file of its own."
        ) from None
    classes = tuple(f"{each.__qualname__}." for each in described.own if isinstance(each, type))
    whole = (each for each in described.own if not getattr(each, "__qualname__", "").startswith(classes))
    shown = filter(None, map(_source, whole))
    text = "\n\n\n".join(["# Passed from Python. This is as much of its source as Python kept.", *shown])
    source = SourceFiles(files={f"{name}.py": f"{text}\n"}, pickled=pickled.getvalue())
    reference = f"<{name}-{described.sha256[:10]}>"
    PASSED[reference] = UserCode(file=PASSED_FILE, name=name, sha256=described.sha256, source=source)
    return reference


class _Copier(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Leave out the id by which cloudpickle would, in this process, rewrite a class and return it."""
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            make, (*arguments, _, last), *rest = reduced
            return make, (*arguments, None, last), *rest
        return reduced


class _Description(cloudpickle.Pickler):  # type: ignore[misc]
    """Hashes what a mixer computes: its instructions, and every value and helper that they reach.

    A plain pickle would not do, since it holds line numbers, file names and a random id for each class.
    """

    def __init__(self, mixer: object) -> None:
        written = io.BytesIO()
        super().__init__(written, protocol=4)
        self.fast = True  # without a memo, equal values give equal bytes
        self.own: list[Any] = []
        self.dump(mixer)
        for each in self.own:  # which grows meanwhile
            self.dump(_contents(each))
        self.sha256 = hashlib.sha256(written.getvalue()).hexdigest()

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, type | FunctionType | ModuleType):
            if is_library(module := module_name(value)):
                return module, getattr(value, "__qualname__", None)
            if value not in self.own:
                self.own.append(value)
            return self.own.index(value)
        if isinstance(value, CodeType):
            steps = [(step.opname, step.argval) for step in dis.get_instructions(value)]
            return value.co_varnames, value.co_argcount, steps
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if hasattr(type(value), "tolist"):
            return [value.tolist()]  # a tensor's pickle holds its address
        return [value.__wrapped__] if "__wrapped__" in getattr(value, "__dict__", ()) else None


def module_name(value: Any) -> str:
    return str(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None))


def is_library(module: str) -> bool:
    return is_installed(module, getattr(sys.modules.get(module.partition(".")[0]), "__file__", None))


def _contents(value: type | FunctionType | ModuleType) -> object:
    if isinstance(value, ModuleType):
        return {name: each for name, each in vars(value).items() if not name.startswith("__")}
    if isinstance(value, type):
        return value.__bases__, {name: each for name, each in vars(value).items() if name not in _BOOKKEEPING}
    used = [value.__globals__.get(name) for name in global_names(value.__code__)]
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def global_names(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from global_names(step.argval)


def _source(value: type | FunctionType | ModuleType) -> str:
    """`inspect` finds no class in a notebook, but each method names its cell."""
    members = vars(value).values() if isinstance(value, type) else [value]
    for member in (inspect.unwrap(each) for each in members if isinstance(each, FunctionType | staticmethod)):
        lines = linecache.getlines(member.__code__.co_filename)
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(lines))):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__:
                    first = min(each.lineno for each in (node, *node.decorator_list))
                    if first <= member.__code__.co_firstlineno <= (node.end_lineno or 0):
                        return textwrap.dedent("".join(lines[first - 1 : node.end_lineno])).rstrip()
    return ""
