"""A suite's TOML file, with what it extends filled in and its paths made absolute."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from dccbench.errors import InputError, suggest
from dccbench.spec.axes import check_grid, check_search
from dccbench.spec.budget import Budget
from dccbench.spec.files import Items, Spec, SpecFile, read_toml, validate
from dccbench.spec.model import Arguments, model_name, refuse_suite_keys
from dccbench.spec.presets import bundled, is_path, locate
from dccbench.spec.study import Match, Questions

DIGITS = "digits"
PRETRAINED = "pretrained"
MAX_EXTENDS = 16
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Entry(Spec):
    """One of a suite's models: a bundled name, a timm name or a model file, and any changes to it."""

    model: str
    name: str | None = None
    label: str | None = None
    arguments: Arguments = Field(default_factory=dict)
    mixer_arguments: Arguments = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _fits_the_flag(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[^\s,/]{1,80}", name):
            raise ValueError(
                "give up to 80 characters, with no comma, slash or space. A label may be any text"
            )
        return name

    @property
    def changes(self) -> Arguments:
        return self.arguments | self.mixer_arguments

    @property
    def known_as(self) -> str:
        """A changed network never goes by the name of the one that it was made from."""
        plain = model_name(self.model)
        return self.name or "_".join([plain, *(f"{key}{value}" for key, value in self.changes.items())])

    def under(self, base: Path) -> Self:
        return self.model_copy(update={"model": absolute(self.model, base)}) if is_path(self.model) else self


def _as_entry(value: object) -> object:
    if not isinstance(value, str | dict | Entry):
        raise ValueError(f"give a model's name in quotes, or a table with the key 'model', not {value!r}")
    return {"model": value} if isinstance(value, str) else value


class SuiteFile(SpecFile, Questions):
    extends: str | None = None
    description: str = ""
    data: str | None = None
    models: Items[Annotated[Entry, BeforeValidator(_as_entry)]] = Field(min_length=1)
    seeds: Items[Seed] = Field(default=(0,), min_length=1)
    init: str | None = None
    init_suite: str | None = None
    cpu_threads: int | None = Field(default=None, ge=1, le=1024)
    budget: Budget
    match: Match | None = None
    grid: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.init and self.init_suite:
            raise ValueError("give only one of init and init_suite")
        return self


def absolute(path: str, base: Path) -> str:
    return str((base / Path(path).expanduser()).absolute())


def data_under(data: str | None, base: Path) -> str | None:
    return data if not data or data == DIGITS else absolute(data, base)


def init_under(init: str | None, base: Path) -> str | None:
    return init if not init or init == PRETRAINED else absolute(init, base)


def read_suite_file(path: Path, extended_by: tuple[Path, ...] = ()) -> SuiteFile:
    own = read_toml(path)
    values = _inherited(own, path, extended_by) if "extends" in own else own
    # An empty table turns off what would be inherited.
    values = {key: value for key, value in values.items() if key == "budget" or value != {}}
    file = validate(SuiteFile, values, path)
    for entry in file.models:
        refuse_suite_keys(f"{path}: models", entry.changes)
    _check_names(file, own, path)
    base, budget = path.parent, file.budget
    inherited_grid, inherited_search = _inherited_axes(file, own)
    grid = inherited_grid | check_grid(own.get("grid", {}), budget, f"{path}: grid")
    search = inherited_search | check_search(own.get("search", {}), budget, f"{path}: search")
    if own.get("search") and search.keys() == {"validation"}:
        raise InputError(f"{path}: search names nothing to search. Add a key, such as lr = [1e-3, 3e-3].")
    match = file.match
    if match and is_path(match.model):
        match = match.model_copy(update={match.quantity: absolute(match.model, base)})
    return file.model_copy(
        update={
            "data": data_under(file.data, base),
            "init": init_under(file.init, base),
            "models": tuple(entry.under(base) for entry in file.models),
            "match": match,
            "grid": grid,
            "search": search,
        }
    )


def _inherited(own: dict[str, Any], path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    """The budget, the grid and the search are changed key by key. Any other key is replaced whole."""
    if not isinstance(reference := own["extends"], str):
        raise InputError(f"{path}: extends should be one suite's name or path, not {reference!r}.")
    try:
        parent_path = path.parent / locate("suite", reference)
    except InputError as error:
        raise InputError(f"{path}: extends: {error}") from None
    chain = (*extended_by, path.resolve())
    if parent_path.resolve() in chain or len(chain) > MAX_EXTENDS:
        raise InputError(f"{path}: extends leads in a circle, or through over {MAX_EXTENDS} files. Cut it.")
    parent = read_suite_file(parent_path, chain)
    kept = {key: getattr(parent, key) for key in parent.model_fields_set}
    if own.keys() & {"init", "init_suite"}:
        kept |= {"init": None, "init_suite": None}
    values = kept | own
    if isinstance(changes := own.get("budget"), dict):
        values["budget"] = parent.budget.changed(changes, f"{path}: budget")
    for key in ("grid", "search"):
        if isinstance(table := own.get(key), dict) and table:
            values[key] = getattr(parent, key) | table
    return values


def _inherited_axes(file: SuiteFile, own: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A key that this file puts in its grid leaves the inherited search, and the reverse."""
    taken = own.get("grid", {}).keys() | own.get("search", {}).keys()
    grid, search = ({key: axes[key] for key in axes if key not in taken} for axes in (file.grid, file.search))
    return grid, search


def _check_names(file: SuiteFile, own: dict[str, Any], path: Path) -> None:
    """Only this file's own: one that it inherits may name a model that it has dropped."""
    known = [*(entry.known_as for entry in file.models), *bundled("model")]
    named = {"against": file.against, "contrasts": [name for each in file.contrasts for name in each.weights]}
    for key in named.keys() & own.keys():
        for name in named[key]:
            if name not in known:
                fix = suggest(name, known, "Add it to models.")
                raise InputError(f"{path}: {key} names {name!r}, which is none of its models. {fix}")
