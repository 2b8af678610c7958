"""A suite's arms: each of its models at each point of its grid."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from dccbench.errors import InputError
from dccbench.models.mixers.registry import custom_keywords
from dccbench.models.registry import BACKBONE_KEYWORDS, argument_names, resolve_model
from dccbench.runtime import processes
from dccbench.spec.axes import budget_part
from dccbench.spec.budget import Budget
from dccbench.spec.files import digest
from dccbench.spec.model import Arguments, ModelSpec, is_lone_mixer
from dccbench.spec.presets import is_path
from dccbench.spec.study import Point, points
from dccbench.spec.suite import Suite
from dccbench.spec.suite_file import Entry, read_suite_file

BACKBONE_SHAPE = ("embed_dim", "depth", "patch_size", "mlp_ratio", "stem")

_USER_KEYWORDS: dict[object, set[str]] = {}


@dataclass(frozen=True)
class PlannedArm:
    entry: Entry
    model: ModelSpec
    values: Point
    # Before the search changes it.
    budget: Budget
    match_count: int | None = None

    @contextmanager
    def naming_its_file(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.entry.model}: {error}") if is_path(self.entry.model) else error from None


def expand(suite: Suite) -> list[PlannedArm]:
    """`match` has yet to set the widths."""
    names = [entry.known_as for entry in suite.entries]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{suite.models_origin}: two models are named {twice[0]!r}. Rename one.")
    arms = (arm_of(suite, entry, point) for point in points(suite.grid) for entry in suite.entries)
    return [*{digest([arm.entry.known_as, arm.values]): arm for arm in arms}.values()]


def arm_of(suite: Suite, entry: Entry, point: Point) -> PlannedArm:
    """The arm's values leave out any key of the grid that only other models have."""
    budget = suite.budget_at(point)
    model, values = _model_of(suite, entry, budget.image_size), dict(point)
    for key in [key for key in point if key not in budget_part(point)]:
        # A key that no model is known to have goes to them all, and building one says what is wrong.
        table = _table_for(model, key) or (None if _any_has(suite, key, budget.image_size) else "arguments")
        if table is None:
            del values[key]
        elif table == "arguments":
            model = model.with_arguments({key: point[key]})
        else:
            model = model.with_arguments({}, {key: point[key]})
    return PlannedArm(entry, model, values, budget)


def _model_of(suite: Suite, entry: Entry, image_size: int) -> ModelSpec:
    try:
        model = resolve_model(entry.model, image_size)
    except InputError as error:
        raise error if is_path(entry.model) else InputError(f"{suite.models_origin}: {error}") from None
    if is_lone_mixer(entry.model):
        model = model.with_arguments(_backbone_of(suite, image_size))
    if entry.mixer_arguments and not model.has_shared_backbone:
        raise InputError(
            f"{suite.models_origin}: {model.name} has no mixer to take mixer_arguments. Use arguments."
        )
    changes = (f"{key} {value}" for key, value in entry.changes.items())
    label = entry.label or entry.name or ", ".join([model.label, *changes])
    model = model.model_copy(update={"name": entry.known_as, "label": label})
    return model.with_arguments(entry.arguments, entry.mixer_arguments)


def _table_for(model: ModelSpec, key: str) -> Literal["arguments", "mixer_arguments"] | None:
    """Return where a model takes this key. What its file gives already needs no look at the user's code."""
    if model.user_code and key in model.user_code.arguments:
        return "mixer_arguments"
    if key in model.arguments or (model.has_shared_backbone and key in BACKBONE_KEYWORDS):
        return "arguments"
    if model.user_code and key in _user_keywords(model):
        return "mixer_arguments" if model.has_shared_backbone else "arguments"
    return "arguments" if key in argument_names(model) else None


def _user_keywords(model: ModelSpec) -> set[str]:
    """The user's code is imported in a process of its own, once for each version of it."""
    assert model.user_code
    if (known_as := (model.user_code.sha256, model.user_code.name, model.stage_mixers)) not in _USER_KEYWORDS:
        try:
            _USER_KEYWORDS[known_as] = processes.run_isolated(partial(_imported_keywords, model))
        except processes.CrashError as error:
            raise InputError(f"the process that imported {model.user_code.file} {error}.") from None
    return _USER_KEYWORDS[known_as]


def _imported_keywords(model: ModelSpec) -> set[str]:
    return set(custom_keywords(model))


def _any_has(suite: Suite, key: str, image_size: int) -> bool:
    """For a key of the suite's own grid its own models count too, since a launch may train only some."""
    is_from_flag = suite.path.suffix == ".toml" and key not in read_suite_file(suite.path).grid
    for entry in suite.entries if is_from_flag else (*suite.entries, *suite.listed):
        with suppress(InputError):
            if _table_for(_model_of(suite, entry, image_size), key):
                return True
    return False


def _backbone_of(suite: Suite, image_size: int) -> Arguments:
    """A lone mixer goes in the backbone of the first model in the suite's file that has the shared one."""
    for entry in suite.listed:
        with suppress(InputError):
            model = resolve_model(entry.model, image_size)
            if model.has_shared_backbone and not is_lone_mixer(entry.model):
                arguments = model.arguments | entry.arguments
                return {key: arguments[key] for key in BACKBONE_SHAPE if key in arguments}
    return {}
