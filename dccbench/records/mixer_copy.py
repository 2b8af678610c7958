"""The copy of a user's mixer that each of its runs keeps. Reading one runs none of it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records.atomic import write_atomically
from dccbench.records.formats import Planned
from dccbench.spec.files import read_text
from dccbench.spec.mixer import MixerCode, MixerSpec, same_code, text_sha256
from dccbench.spec.model import ModelSpec
from dccbench.spec.passed import PASSED_FILE

MIXER_COPY = "mixer"


def keep_copy(run: Path, mixer: MixerSpec | None) -> None:
    for file, text in mixer.code.files.items() if mixer and mixer.code else ():
        path = run / MIXER_COPY / file
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)


def kept_model(copy: Path) -> ModelSpec:
    """Return a run's model with the code that it kept, for a user who has named that copy."""
    planned = Planned.read(copy.absolute().parent)
    if not planned or not (mixer := planned.spec.model.mixer):
        raise InputError(f"{copy}: not in the folder of a run with its own mixer. Give a model file.")
    if mixer.file == PASSED_FILE:
        raise InputError(
            f"{copy}: {mixer.name} was passed from Python, so this is only to read. Pass it again."
        )
    files = _read_copy(copy, mixer)
    code = MixerCode(files=files, origins={file: str(copy.absolute() / file) for file in files})
    return planned.spec.model.model_copy(update={"mixer": mixer.model_copy(update={"code": code})})


def as_trained(model: ModelSpec, runs: Iterable[Path]) -> ModelSpec:
    """Where only comments or layout have changed since one of these runs, take its text, and so its hash."""
    if not model.mixer or not (code := model.mixer.code) or code.pickled:
        return model
    earlier: dict[str, tuple[Path, MixerSpec]] = {}
    for run in sorted(runs):
        with suppress(InputError):
            if (planned := Planned.read(run)) and (mixer := planned.spec.model.mixer):
                if (mixer.sha256, planned.spec.model.name) == (model.mixer.sha256, model.name):
                    return model
                if mixer.name == model.mixer.name and (run / MIXER_COPY).is_dir():
                    earlier.setdefault(mixer.sha256, (run / MIXER_COPY, mixer))
    for copy, mixer in earlier.values():
        with suppress(InputError):
            if same_code(files := _read_copy(copy, mixer), code.files):
                then = {"sha256": mixer.sha256, "code": code.model_copy(update={"files": files})}
                return model.model_copy(update={"mixer": model.mixer.model_copy(update=then)})
    return model


def _read_copy(copy: Path, mixer: MixerSpec) -> dict[str, str]:
    files = {path.relative_to(copy).as_posix(): read_text(path) for path in copy.rglob("*.py")}
    if text_sha256(files) != mixer.sha256:
        raise InputError(f"{copy}: no longer the code that the run trained. Restore it.")
    return files
