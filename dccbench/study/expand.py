"""A suite's arms: each of its models at each point of its grid."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dccbench.errors import InputError
from dccbench.models.registry import resolve_model
from dccbench.spec.axes import budget_part
from dccbench.spec.budget import Budget
from dccbench.spec.model import Arguments, ModelSpec, is_lone_mixer
from dccbench.spec.presets import is_path
from dccbench.spec.study import Point, points
from dccbench.spec.suite import Suite
from dccbench.spec.suite_file import Entry

BACKBONE_SHAPE = ("embed_dim", "depth", "patch_size", "mlp_ratio")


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
    """Nothing is built or opened but the models' files. `match` has yet to set the widths."""
    names = [entry.known_as for entry in suite.entries]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{suite.models_origin}: two models are named {twice[0]!r}. Rename one.")
    return [arm_of(suite, entry, point) for point in points(suite.grid) for entry in suite.entries]


def arm_of(suite: Suite, entry: Entry, point: Point) -> PlannedArm:
    budget = suite.budget_at(point)
    try:
        model = resolve_model(entry.model, budget.image_size)
    except InputError as error:
        raise error if is_path(entry.model) else InputError(f"{suite.models_origin}: {error}") from None
    if is_lone_mixer(entry.model):
        model = with_arguments(model, _backbone_of(suite, budget.image_size))
    if entry.mixer_arguments and not model.has_shared_backbone:
        raise InputError(
            f"{suite.models_origin}: {model.name} has no mixer to take mixer_arguments. Use arguments."
        )
    changes = (f"{key} {value}" for key, value in entry.changes.items())
    label = entry.label or entry.name or ", ".join([model.label, *changes])
    model = model.model_copy(update={"name": entry.known_as, "label": label})
    model = with_arguments(model, entry.arguments, entry.mixer_arguments)
    # A key of the grid is the mixer's if the model already gives its mixer that key.
    varied = {key: value for key, value in point.items() if key not in budget_part(point)}
    for_mixer = {key: varied.pop(key) for key in list(varied) if model.mixer and key in model.mixer.arguments}
    return PlannedArm(entry, with_arguments(model, varied, for_mixer), point, budget)


def _backbone_of(suite: Suite, image_size: int) -> Arguments:
    """A lone mixer goes in the backbone of the first model in the suite's file that has the shared one."""
    for entry in suite.listed:
        with suppress(InputError):
            model = resolve_model(entry.model, image_size)
            if model.has_shared_backbone and not is_lone_mixer(entry.model):
                arguments = model.arguments | entry.arguments
                return {key: arguments[key] for key in BACKBONE_SHAPE if key in arguments}
    return {}


def with_arguments(model: ModelSpec, arguments: Arguments, for_mixer: Arguments | None = None) -> ModelSpec:
    """A bundled mixer takes its arguments among the backbone's."""
    if not model.mixer:
        return model.model_copy(update={"arguments": model.arguments | arguments | (for_mixer or {})})
    mixer = model.mixer.model_copy(update={"arguments": model.mixer.arguments | (for_mixer or {})})
    return model.model_copy(update={"arguments": model.arguments | arguments, "mixer": mixer})
