"""A suite: one data set, one budget, and the models and seeds to run under it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dccbench.errors import InputError
from dccbench.spec.axes import budget_part, check_grid, check_search, read_axis_flags, read_settings
from dccbench.spec.budget import Budget
from dccbench.spec.presets import bundled, locate
from dccbench.spec.study import Axes, Match, Point, Questions, Search, points
from dccbench.spec.suite_file import (
    DIGITS,
    PRETRAINED,
    Entry,
    SuiteFile,
    absolute,
    data_under,
    init_under,
    read_suite_file,
)

__all__ = [
    "DIGITS",
    "PRETRAINED",
    "Suite",
    "entry_named",
    "init_flag",
    "load_suite",
    "parse_seeds",
    "split_models",
]

MAX_RUNS = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Suite:
    """A suite file with the command line's changes applied and its paths made absolute."""

    name: str
    path: Path
    description: str
    data: str | None
    entries: tuple[Entry, ...]
    # The file's own, whichever this launch trains.
    listed: tuple[Entry, ...]
    # The file or flag that named the models, for error messages.
    models_origin: str
    seeds: tuple[int, ...]
    # PRETRAINED, or a path.
    init: str | None
    init_suite: str | None
    cpu_threads: int | None
    # Before the grid and the search change it.
    budget: Budget
    grid: Axes
    search: Search | None
    match: Match | None
    # The model that `match` names, which need not be among this launch's.
    match_entry: Entry | None
    questions: Questions

    def __post_init__(self) -> None:
        trials = math.prod(map(len, self.search.axes.values())) if self.search else 0
        if (count := self.arm_count * (trials + len(self.seeds))) > MAX_RUNS:
            fewer = "seeds or values" if self.grid or self.search else "seeds"
            raise InputError(f"{self.path}: {count} runs is over the limit of {MAX_RUNS}. Use fewer {fewer}.")

    @property
    def arm_count(self) -> int:
        """At most: a key of the grid that a model lacks gives it no further arm."""
        return len(self.entries) * math.prod(map(len, self.grid.values()))

    @property
    def models(self) -> tuple[str, ...]:
        """The names and files that the entries are made from."""
        return tuple(dict.fromkeys(entry.model for entry in self.entries))

    @property
    def settings(self) -> list[Point]:
        """With no search there is one, which changes nothing."""
        return points(self.search.axes if self.search else {})

    @property
    def is_as_bundled(self) -> bool:
        return (
            self.path == bundled("suite").get(self.name) and self.budget == read_suite_file(self.path).budget
        )

    def budget_at(self, point: Point) -> Budget:
        return self.budget.at(budget_part(point), f"{self.path}, at {point}")


def load_suite(
    reference: str,
    *,
    data: str | None = None,
    models: Sequence[str] | None = None,
    seeds: str | None = None,
    settings: Sequence[str] = (),
    grid: Sequence[str] = (),
    search: Sequence[str] = (),
    init: str | None = None,
) -> Suite:
    """Read a suite. Paths in the file are relative to the file; those in flags, to the working folder."""
    path = locate("suite", reference)
    file = read_suite_file(path)
    named = (
        file.models if models is None else [entry_named(name, file.models) for name in split_models(models)]
    )
    entries = tuple({entry.model_dump_json(): entry for entry in named}.values())
    budget, axes, trials = _with_flags(file, path, settings, grid, search)
    questions = Questions.model_validate(file.model_dump(include=set(Questions.model_fields)))
    return Suite(
        name=path.stem,
        path=path,
        description=file.description,
        data=file.data if data is None else data_under(data, Path.cwd()),
        entries=entries,
        listed=file.models,
        models_origin=f"{path}: models" if models is None else "--models",
        seeds=tuple(dict.fromkeys(file.seeds)) if seeds is None else parse_seeds(seeds),
        init=init_flag(init) if init else file.init,
        init_suite=None if init else file.init_suite,
        cpu_threads=file.cpu_threads,
        budget=budget,
        grid=axes,
        search=trials,
        match=file.match,
        match_entry=entry_named(file.match.model, (*file.models, *entries)) if file.match else None,
        questions=questions,
    )


def entry_named(name: str, listed: Sequence[Entry]) -> Entry:
    """A name that the file gives to one of its models means that model."""
    known = (entry for entry in listed if entry.known_as == name)
    return next(known, Entry(model=name).under(Path.cwd()))


def _with_flags(
    file: SuiteFile, path: Path, settings: Sequence[str], grid: Sequence[str], search: Sequence[str]
) -> tuple[Budget, Axes, Search | None]:
    """A key that one of the three flags names leaves the file's grid and search."""
    fixed = read_settings(settings)
    budget = file.budget.changed(fixed, "--set")
    own_grid = check_grid(read_axis_flags("--grid", grid), budget, "--grid")
    own_search = check_search(read_axis_flags("--search", search), budget, "--search")
    taken = [*fixed, *own_grid, *own_search]
    if twice := [key for key in taken if taken.count(key) > 1]:
        raise InputError(f"{twice[0]} is in more than one of --set, --grid and --search. Keep it in one.")
    if both := sorted(file.grid.keys() & file.search.keys()):
        raise InputError(f"{path}: {both[0]} is in both the grid and the search. Keep it in one.")
    axes = {key: values for key, values in file.grid.items() if key not in taken} | own_grid
    searched = {key: values for key, values in file.search.items() if key not in taken} | own_search
    share = {"validation": searched.pop("validation")} if "validation" in searched else {}
    if own_search and not searched:
        raise InputError("--search names nothing to search. Add --search lr=V1,V2.")
    return budget, axes, Search(axes=dict(sorted(searched.items())), **share) if searched else None


def init_flag(init: str) -> str | None:
    # The flag took paths before it took this word.
    if init == PRETRAINED and Path(init).exists():
        log.warning(
            '--init %s names the path ./%s here. For published weights, put init = "%s" in the suite.',
            *[init] * 3,
        )
        return absolute(init, Path.cwd())
    return init_under(init, Path.cwd())


def _filled(flag: str, values: Sequence[str]) -> tuple[str, ...]:
    items = tuple(item.strip() for item in values if item.strip())
    if not items:
        raise InputError(f"{flag} is empty. Give one or more values, separated by commas.")
    return items


def split_models(names: Sequence[str]) -> tuple[str, ...]:
    return _filled("--models", names)


def parse_seeds(text: str) -> tuple[int, ...]:
    items = _filled("--seeds", text.split(","))
    if not all(item.isdecimal() and int(item) < 2**32 for item in items):
        raise InputError(f"--seeds {text}: give whole numbers from 0 to {2**32 - 1}, such as --seeds 0,1,2.")
    return tuple(dict.fromkeys(map(int, items)))
