"""A user's own token mixer, as a model file names it."""

import ast
import hashlib
from pathlib import Path

from pydantic import Field, JsonValue

from dccbench.errors import InputError
from dccbench.spec.files import Spec, read_text


class MixerSpec(Spec):
    file: str
    name: str
    sha256: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    # Read once, so that later edits reach no planned or queued run. Never stored in a record,
    # so that opening someone else's run folder runs none of their code.
    source: str | None = Field(default=None, exclude=True, repr=False)


def read_mixer(model_file: Path, reference: str, arguments: dict[str, JsonValue]) -> MixerSpec:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f'{model_file}: mixer should read like "my_mixer.py:MyMixer", not {reference!r}.')
    path = model_file.parent / Path(file).expanduser()
    source = read_text(path)
    _refuse_local_imports(path, source)
    sha256 = hashlib.sha256(source.encode()).hexdigest()
    return MixerSpec(file=path.name, name=name, sha256=sha256, arguments=arguments, source=source)


def _refuse_local_imports(path: Path, source: str) -> None:
    """A neighbour's text would be in neither the run's hash nor a job's snapshot."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: SyntaxError: {error.msg}.") from None
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    for name in sorted({module.partition(".")[0] for module in modules} - {"dccbench"}):
        for folder in (path.parent, Path.cwd()):
            if (folder / f"{name}.py").exists() or any((folder / name).glob("*.py")):
                raise InputError(
                    f"{path}: imports {name} from {folder}. A mixer is one file: move that code in."
                )
