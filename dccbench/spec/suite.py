"""A suite: one data set, one budget, and the models and seeds to run under it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from dccbench.errors import InputError
from dccbench.spec.budget import Budget
from dccbench.spec.files import Items, SpecFile, read_toml, validate
from dccbench.spec.presets import is_path, locate

DIGITS = "digits"
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class SuiteFile(SpecFile):
    description: str = ""
    data: str | None = None
    models: Items[str] = Field(min_length=1)
    seeds: Items[Seed] = Field(default=(0,), min_length=1)
    init_suite: str | None = None
    cpu_threads: int | None = Field(default=None, ge=1, le=1024)
    budget: Budget


@dataclass(frozen=True)
class Suite:
    """A suite file with the command line's changes applied and its paths made absolute."""

    name: str
    path: Path
    description: str
    data: str | None
    models: tuple[str, ...]
    # The file or flag that named the models, for error messages.
    models_origin: str
    seeds: tuple[int, ...]
    init_suite: str | None
    cpu_threads: int | None
    budget: Budget


def load_suite(
    reference: str,
    *,
    data: str | None = None,
    models: str | None = None,
    seeds: str | None = None,
    settings: Sequence[str] = (),
) -> Suite:
    """Read a suite. Paths in the file are relative to the file; those in flags, to the working folder."""
    path = locate("suite", reference)
    file = validate(SuiteFile, read_toml(path), path)
    data, data_base = (file.data, path.parent) if data is None else (data, Path.cwd())
    names, base = (file.models, path.parent) if models is None else (_split("--models", models), Path.cwd())
    return Suite(
        name=path.stem,
        path=path,
        description=file.description,
        data=data if not data or data == DIGITS else _absolute(data, data_base),
        models=tuple(dict.fromkeys(_absolute(name, base) if is_path(name) else name for name in names)),
        models_origin=f"{path}: models" if models is None else "--models",
        seeds=tuple(dict.fromkeys(file.seeds if seeds is None else _parse_seeds(seeds))),
        init_suite=file.init_suite,
        cpu_threads=file.cpu_threads,
        budget=file.budget.with_settings(settings),
    )


def _absolute(path: str, base: Path) -> str:
    return str((base / Path(path).expanduser()).absolute())


def _split(flag: str, text: str) -> tuple[str, ...]:
    items = tuple(item.strip() for item in text.split(",") if item.strip())
    if not items:
        raise InputError(f"{flag} is empty. Give one or more values, separated by commas.")
    return items


def _parse_seeds(text: str) -> list[int]:
    items = _split("--seeds", text)
    if not all(item.isdecimal() and int(item) < 2**32 for item in items):
        raise InputError(f"--seeds {text}: give whole numbers from 0 to {2**32 - 1}, such as --seeds 0,1,2.")
    return [int(item) for item in items]
