"""A user's own token mixer, as a model file names it."""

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
    sha256 = hashlib.sha256(source.encode()).hexdigest()
    return MixerSpec(file=path.name, name=name, sha256=sha256, arguments=arguments, source=source)
