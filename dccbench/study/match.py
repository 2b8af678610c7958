"""Widen or narrow each arm to another model's parameters or MACs."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from torch import nn

from dccbench.cost.count import add_up, count_parts
from dccbench.errors import InputError
from dccbench.models.registry import build_model
from dccbench.runtime import processes
from dccbench.spec.files import digest
from dccbench.spec.model import ModelSpec
from dccbench.spec.options import DeviceType
from dccbench.spec.study import Point
from dccbench.spec.suite import Suite
from dccbench.study.checks.trial import device_for, is_out_of_reach, placed
from dccbench.study.expand import PlannedArm, arm_of, with_arguments

WIDTH = "embed_dim"
MAX_WIDTH = 2048
# A width must often be a multiple of the heads, so this many in a row may fail to build.
MOST_SKIPPED = 16
WARN_FROM_GAP = 0.1

log = logging.getLogger(__name__)


def matched(suite: Suite, arms: list[PlannedArm], classes: int, device: DeviceType) -> list[PlannedArm]:
    """Each arm is matched to the named model at its own point of the grid."""
    if not suite.match or not suite.match_entry:
        return arms
    counter, found = _Counter(suite.match.quantity, classes, device, suite.budget.precision), []
    for arm in arms:
        reference, size = reference_at(suite, arm.values), arm.budget.image_size
        target = counter.count(reference, size)
        with arm.naming_its_file():
            model, count = _resized(counter, arm.model, size, target) or (arm.model, target)
        if abs(gap := count / target - 1) > WARN_FROM_GAP:
            log.warning(
                "No width brings %s nearer than %+.0f%% to %s.", model.name, 100 * gap, reference.name
            )
        found.append(replace(arm, model=model, match_count=target))
    return found


def _resized(counter: "_Counter", model: ModelSpec, size: int, target: int) -> tuple[ModelSpec, int] | None:
    """Return the model and its count, or None if it cannot be counted here."""

    def resize() -> tuple[ModelSpec, int]:
        resized = counter.resized(model, size, target)
        return resized, counter.count(resized, size)

    try:
        # A user's mixer that crashes should cost its own runs alone.
        return processes.in_a_fork(resize) if model.mixer and processes.can_fork() else resize()
    except processes.CrashError as error:
        log.warning("The process that counted %s %s, so it keeps its width.", model.name, error)
    except InputError:
        if not is_out_of_reach(model, counter.device):
            raise
        log.warning(
            "%s cannot be counted without a GPU, so it keeps its width. To match it, submit from a "
            "machine that has one.",
            model.name,
        )
    return None


def reference_at(suite: Suite, point: Point) -> ModelSpec:
    assert suite.match_entry, "only a suite that matches has a reference"
    return arm_of(replace(suite, models_origin=f"{suite.path}: match"), suite.match_entry, point).model


@dataclass
class _Counter:
    quantity: str
    classes: int
    device: DeviceType
    precision: str
    _counts: dict[str, int] = field(default_factory=dict)

    def count(self, model: ModelSpec, size: int) -> int:
        if (key := digest([model.identity(), size])) not in self._counts:
            with placed(built := self._build(model, size), device_for(model, self.device), self.precision):
                cost = add_up(count_parts(built, model.name, size))
            self._counts[key] = getattr(cost, self.quantity)
        return self._counts[key]

    def resized(self, model: ModelSpec, size: int, target: int) -> ModelSpec:
        if self.count(model, size) == target:
            return model
        own = self._width(model, size)

        def at(width: int) -> ModelSpec:
            # Unchanged, the model keeps its runs' names.
            return model if width == own else with_arguments(model, {WIDTH: width})

        def count_at(width: int) -> int | None:
            with suppress(InputError):
                return self.count(at(width), size)
            return None

        return at(nearest_width(count_at, own, target))

    def _width(self, model: ModelSpec, size: int) -> int:
        if isinstance(given := model.arguments.get(WIDTH), int):
            return given
        if isinstance(default := getattr(self._build(model, size), WIDTH, None), int):
            with suppress(InputError):
                self._build(with_arguments(model, {WIDTH: default}), size)
                return default
        raise InputError(
            f"match changes a model's {WIDTH}, and {model.name} has none. Leave one of them out."
        )

    def _build(self, model: ModelSpec, size: int) -> nn.Module:
        return build_model(model, num_classes=self.classes, img_size=size)


def nearest_width(count_at: Callable[[int], int | None], own: int, target: int) -> int:
    """`count_at` rises with the width, and gives None for one that cannot be built."""
    width, count = own, count_at(own) or 0
    # Counts go with the square of the width, roughly, so a few jumps end close by.
    for _ in range(3):
        guess = min(MAX_WIDTH, max(1, round(width * math.sqrt(target / count))))
        width, count = _first_built(count_at, guess - guess % _step(guess), 1) or (width, count)
    direction = 1 if count < target else -1
    while neighbour := _first_built(count_at, _next(width, direction), direction):
        if abs(neighbour[1] - target) >= abs(count - target):
            break
        width, count = neighbour
    return own if abs((count_at(own) or 0) - target) <= abs(count - target) else width


def _step(width: int) -> int:
    """Fine enough to come within about 3%, and no finer, since GPUs are slow at odd widths."""
    return max(1, 2 ** (width.bit_length() - 1) // 32)


def _next(width: int, direction: int) -> int:
    step = _step(width if direction > 0 else max(1, width - 1))
    return (width // step + 1) * step if direction > 0 else (width - 1) // step * step


def _first_built(count_at: Callable[[int], int | None], width: int, direction: int) -> tuple[int, int] | None:
    for _ in range(MOST_SKIPPED):
        if not 0 < width <= MAX_WIDTH:
            break
        if count := count_at(width):
            return width, count
        width = _next(width, direction)
    return None
