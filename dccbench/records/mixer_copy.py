"""The copy of a user's mixer or network that each of its runs keeps. Reading one runs none of it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records.atomic import write_atomically
from dccbench.records.formats import Planned
from dccbench.spec.files import read_text
from dccbench.spec.model import ModelSpec
from dccbench.spec.passed import PASSED_FILE
from dccbench.spec.user_code import SourceFiles, UserCode, same_code, text_sha256

MIXER_COPY = "mixer"


def keep_copy(run: Path, code: UserCode | None) -> None:
    for file, text in code.source.files.items() if code and code.source else ():
        path = run / MIXER_COPY / file
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)


def kept_model(copy: Path) -> ModelSpec:
    """Return a run's model with the code that it kept, for a user who has named that copy."""
    planned = Planned.read(copy.absolute().parent)
    if not planned or not (code := planned.spec.model.user_code):
        raise InputError(f"{copy}: not in the folder of a run with code of its own. Give a model file.")
    if code.file == PASSED_FILE:
        raise InputError(
            f"{copy}: {code.name} was passed from Python, so this is only to read. Pass it again."
        )
    files = _read_copy(copy, code)
    source = SourceFiles(files=files, origins={file: str(copy.absolute() / file) for file in files})
    return planned.spec.model.model_copy(update={"user_code": code.model_copy(update={"source": source})})


def as_trained(model: ModelSpec, runs: Iterable[Path]) -> ModelSpec:
    """Where only comments or layout have changed since one of these runs, take its text, and so its hash."""
    if not (code := model.user_code) or not (source := code.source) or source.pickled:
        return model
    earlier: dict[str, tuple[Path, UserCode]] = {}
    for run in sorted(runs):
        with suppress(InputError):
            if (planned := Planned.read(run)) and (trained := planned.spec.model.user_code):
                if (trained.sha256, planned.spec.model.name) == (code.sha256, model.name):
                    return model
                if trained.name == code.name and (run / MIXER_COPY).is_dir():
                    earlier.setdefault(trained.sha256, (run / MIXER_COPY, trained))
    for copy, trained in earlier.values():
        with suppress(InputError):
            if same_code(files := _read_copy(copy, trained), source.files):
                then = {"sha256": trained.sha256, "source": source.model_copy(update={"files": files})}
                return model.model_copy(update={"user_code": code.model_copy(update=then)})
    return model


def _read_copy(copy: Path, code: UserCode) -> dict[str, str]:
    files = {path.relative_to(copy).as_posix(): read_text(path) for path in copy.rglob("*.py")}
    if text_sha256(files) != code.sha256:
        raise InputError(f"{copy}: no longer the code that the run trained. Restore it.")
    return files
