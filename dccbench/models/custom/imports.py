"""Import a user's files from the text that was read, under names that no other code uses."""

import builtins
import copy
import importlib
import linecache
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from timm.models import register_model

from dccbench.runtime.state import isolated_torch_state, seed_everything
from dccbench.spec.user_code import SourceFiles

PACKAGE_PREFIX = "dccbench_mixer_"

# By the hash of the code that uses it: a copy of each of timm's tables of models.
_TIMM_REGISTRIES: dict[str, dict[str, Any]] = {}


def package_of(sha256: str) -> str:
    return f"{PACKAGE_PREFIX}{sha256[:16]}"


def import_file(file: str, source: SourceFiles, sha256: str) -> ModuleType:
    """Two versions of one helper can then be compared in one process."""
    package = package_of(sha256)
    name = _module_name(package, PurePosixPath(file))
    if name not in sys.modules:
        sys.meta_path.insert(0, _Importer(package, source))
    return importlib.import_module(name)


@contextmanager
def importing() -> Iterator[None]:
    """A file that seeds a generator or draws from one changes no run, whichever run imports it first."""
    with isolated_torch_state():
        seed_everything(0, 0, 0)
        yield


@contextmanager
def own_timm_registry(sha256: str) -> Iterator[None]:
    """Research files register networks under timm's own names. Only the code that did so then sees them."""
    registry = vars(sys.modules[register_model.__module__])
    shared = {
        name: each for name, each in registry.items() if isinstance(each, dict | set) and "__" not in name
    }
    if sha256 not in _TIMM_REGISTRIES:
        _TIMM_REGISTRIES[sha256] = {name: _copied(table) for name, table in shared.items()}
    registry.update(_TIMM_REGISTRIES[sha256])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Overwriting .* in registry")
            yield
    finally:
        registry.update(shared)


def _copied(table: dict[str, Any] | set[str]) -> dict[str, Any] | set[str]:
    own = copy.copy(table)
    if isinstance(own, dict):
        own.update({key: value.copy() for key, value in own.items() if isinstance(value, dict | list | set)})
    return own


def _module_name(package: str, file: PurePosixPath) -> str:
    is_package = file.name == "__init__.py" and file.parent.parts
    parts = file.parent.parts if is_package else (*file.parent.parts, file.stem)
    return ".".join([package, *(part.replace(".", "_") for part in parts)])


class _Importer(MetaPathFinder, Loader):
    def __init__(self, package: str, source: SourceFiles) -> None:
        self._package, self._source = package, source
        self._files = {_module_name(package, PurePosixPath(file)): file for file in source.files}
        self._packages = {
            name.rsplit(".", up)[0] for name in self._files for up in range(1, name.count(".") + 1)
        }

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._files and name not in self._packages:
            return None
        file = self._files.get(name, "")
        spec = ModuleSpec(name, self, is_package=name in self._packages or file.endswith("/__init__.py"))
        if file.endswith("/__init__.py"):  # for any compiled extension in that folder
            spec.submodule_search_locations = [str(Path(self._source.origins[file]).parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if not (file := self._files.get(module.__name__)):
            return
        text, shown = self._source.files[file], f"{self._package}/{file}"
        # Triton and tracebacks read a function's source from here.
        linecache.cache[shown] = (len(text), None, [f"{line}\n" for line in text.split("\n")], shown)
        own_builtins = vars(builtins) | {"__import__": self._import}
        vars(module).update(__file__=self._source.origins[file], __builtins__=own_builtins)
        with importing():
            exec(compile(text, shown, "exec", dont_inherit=True), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        top = f"{self._package}.{name.partition('.')[0]}"
        if level or not (top in self._files or top in self._packages):
            return builtins.__import__(name, globals, locals, fromlist, level)
        return builtins.__import__(name, {"__package__": self._package}, None, fromlist, 1)
