"""A suite: one data set, one budget, and the models and seeds to run under it."""

import logging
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
PRETRAINED = "pretrained"
Seed = Annotated[int, Field(ge=0, lt=2**32)]

log = logging.getLogger(__name__)


class SuiteFile(SpecFile):
    description: str = ""
    data: str | None = None
    models: Items[str] = Field(min_length=1)
    seeds: Items[Seed] = Field(default=(0,), min_length=1)
    init: str | None = None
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
    # PRETRAINED, or a path.
    init: str | None
    init_suite: str | None
    cpu_threads: int | None
    budget: Budget


def load_suite(
    reference: str,
    *,
    data: str | None = None,
    models: Sequence[str] | None = None,
    seeds: str | None = None,
    settings: Sequence[str] = (),
    init: str | None = None,
) -> Suite:
    """Read a suite. Paths in the file are relative to the file; those in flags, to the working folder."""
    path = locate("suite", reference)
    file = validate(SuiteFile, read_toml(path), path)
    if file.init and file.init_suite:
        raise InputError(f"{path}: give only one of init and init_suite.")
    data, data_base = (file.data, path.parent) if data is None else (data, Path.cwd())
    names, base = (file.models, path.parent) if models is None else (_filled("--models", models), Path.cwd())
    return Suite(
        name=path.stem,
        path=path,
        description=file.description,
        data=data if not data or data == DIGITS else _absolute(data, data_base),
        models=tuple(dict.fromkeys(_absolute(name, base) if is_path(name) else name for name in names)),
        models_origin=f"{path}: models" if models is None else "--models",
        seeds=tuple(dict.fromkeys(file.seeds if seeds is None else _parse_seeds(seeds))),
        init=_init_flag(init) if init else _init_key(file.init, path.parent),
        init_suite=None if init else file.init_suite,
        cpu_threads=file.cpu_threads,
        budget=file.budget.with_settings(settings),
    )


def _absolute(path: str, base: Path) -> str:
    return str((base / Path(path).expanduser()).absolute())


def _init_key(init: str | None, base: Path) -> str | None:
    return init if not init or init == PRETRAINED else _absolute(init, base)


def _init_flag(init: str) -> str | None:
    # The flag took paths before it took this word.
    if init == PRETRAINED and Path(init).exists():
        log.warning(
            '--init %s names the path ./%s here. For published weights, put init = "%s" in the suite.',
            *[init] * 3,
        )
        return _absolute(init, Path.cwd())
    return _init_key(init, Path.cwd())


def _filled(flag: str, values: Sequence[str]) -> tuple[str, ...]:
    items = tuple(item.strip() for item in values if item.strip())
    if not items:
        raise InputError(f"{flag} is empty. Give one or more values, separated by commas.")
    return items


def _parse_seeds(text: str) -> list[int]:
    items = _filled("--seeds", text.split(","))
    if not all(item.isdecimal() and int(item) < 2**32 for item in items):
        raise InputError(f"--seeds {text}: give whole numbers from 0 to {2**32 - 1}, such as --seeds 0,1,2.")
    return [int(item) for item in items]
