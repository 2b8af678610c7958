"""The code of a user's own mixer or network. Reading it runs none of it."""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import Field, JsonValue

from dccbench.errors import InputError
from dccbench.spec.files import Spec, digest, read_text

Layout = Literal["nhwc", "nchw", "nlc"]

MAX_FILES = 300
# Never a user's own code, even as a checkout.
_LIBRARIES = {"dccbench", "timm", "torch", "triton", *sys.stdlib_module_names}


class SourceFiles(Spec):
    # Each file's text, by its path as the others import it.
    files: dict[str, str]
    # Where each was read, so that the code finds any data beside it.
    origins: dict[str, str] = Field(default_factory=dict)
    # Of a class that exists only in the caller's process. Its `files` are for reading.
    pickled: bytes | None = None


class UserCode(Spec):
    """A class or function that builds a mixer or a whole network."""

    # One of the source's files, or the name of an installed module.
    file: str
    name: str
    sha256: str
    # A mixer's own. A network's are its model's.
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    # What a mixer takes, if its model file says.
    layout: Layout | None = None
    # Read once, so that later edits reach no planned or queued run. Never stored in a record,
    # so that opening someone else's run folder runs none of their code.
    source: SourceFiles | None = Field(default=None, exclude=True, repr=False)

    def at(self, reference: str) -> Self:
        """Return another builder in the same source, given as "file:Name", or as ":Name" in this file."""
        file, _, name = reference.rpartition(":")
        return self.model_copy(update={"file": file or self.file, "name": name})


def names_code(reference: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+", reference))


def read_code(reference: str, folder: Path) -> UserCode:
    """Read `file.py:Class` or `package.module:Class`, looking in `folder` and then the working folder."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py"):
        path = (folder / Path(place).expanduser()).absolute()
        top = path.parent
        while (top / "__init__.py").is_file() and top != top.parent:
            top = top.parent
        is_relative = any(
            isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(_read(path)[1])
        )
        roots = [top if is_relative else path.parent, path.parent, top, folder.absolute(), Path.cwd()]
    elif found := find_module(place, folder):
        roots, path = [found[0]], found[1]
    else:
        raise InputError(f"no module {place!r} in {folder}, the working folder or this Python. Install it.")
    file = path.relative_to(roots[0]).as_posix()
    if not place.endswith(".py") and is_installed(place, str(path)):
        file, source = place, SourceFiles(files={file: _read(path)[0]})
    else:
        source = _with_neighbours(file, roots)
    return UserCode(file=file, name=name, sha256=text_sha256(source.files), source=source)


def joined(codes: Sequence[UserCode]) -> UserCode:
    """Return the first, with the source of them all."""
    if len(codes) == 1:
        return codes[0]
    files: dict[str, str] = {}
    origins: dict[str, str] = {}
    for code in codes:
        assert code.source
        origins |= code.source.origins
        for path, text in code.source.files.items():
            # Under its own path, an installed module's text would hide its package from the other files.
            file = path if path in code.source.origins else f"installed-{code.file}.py"
            if files.setdefault(file, text) != text:
                raise InputError(f"a model's mixers use two different files named {file}. Rename one.")
    whole = SourceFiles(files=files, origins=origins)
    return codes[0].model_copy(update={"sha256": text_sha256(files), "source": whole})


def find_module(name: str, folder: Path) -> tuple[Path, Path] | None:
    """Return the folder that a module is imported from, and its file. No package is imported to find it."""
    top = name.partition(".")[0]
    roots = [] if top in _LIBRARIES else [folder.absolute(), Path.cwd()]
    if top != "__main__" and (found := importlib.util.find_spec(top)):
        roots += [Path(each).parent for each in found.submodule_search_locations or [found.origin or ""]]
    located = _locate(name.split("."), roots)
    return located and (located[0], located[0] / located[1])


def is_installed(module: str, file: str | None) -> bool:
    in_library = {"site-packages", "dist-packages"} & {*Path(file or "").parts}
    return module != "__main__" and (module.partition(".")[0] in _LIBRARIES or bool(in_library))


def text_sha256(files: Mapping[str, str]) -> str:
    return (
        hashlib.sha256(next(iter(files.values())).encode()).hexdigest() if len(files) == 1 else digest(files)
    )


def same_code(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Comments, docstrings and layout do not count."""
    return first.keys() == second.keys() and all(
        first[file] == second[file] or _syntax(first[file], file) == _syntax(second[file], file)
        for file in first
    )


def _syntax(text: str, file: str) -> str:
    tree = _parse(text, file)
    for node in ast.walk(tree):
        can_have_one = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if can_have_one and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return ast.dump(tree)


def _with_neighbours(first: str, roots: Sequence[Path]) -> SourceFiles:
    paths, files = {first: roots[0] / first}, dict[str, str]()
    while unread := sorted(paths.keys() - files.keys()):
        if len(paths) > MAX_FILES:
            raise InputError(
                f"{paths[first]}: imports over {MAX_FILES} files around it. Install them as a package."
            )
        files[unread[0]], tree = _read(paths[unread[0]])
        for parts in _imports(tree, PurePosixPath(unread[0]).parent.parts):
            for depth in range(1, len(parts) + 1):
                if parts[0] not in _LIBRARIES and (located := _locate(parts[:depth], roots)):
                    paths.setdefault(located[1], located[0] / located[1])
    return SourceFiles(files=files, origins={file: str(path) for file, path in paths.items()})


def _imports(tree: ast.Module, package: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield whatever may be a module that the file needs, its own package first."""
    yield package
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else ()
            yield from ([*base, *module, alias.name] for alias in node.names)


def _locate(parts: Sequence[str], roots: Sequence[Path]) -> tuple[Path, str] | None:
    files = ("/".join(parts) + "/__init__.py", "/".join(parts) + ".py")
    return next(((root, file) for root in roots for file in files if (root / file).is_file()), None)


def _read(path: Path) -> tuple[str, ast.Module]:
    text = read_text(path)
    return text, _parse(text, path)


def _parse(text: str, origin: object) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError as error:
        raise InputError(f"{origin}, line {error.lineno}: SyntaxError: {error.msg}.") from None
    except (RecursionError, MemoryError, ValueError):
        raise InputError(f"{origin}: not Python that can be read. Check that it is the right file.") from None
