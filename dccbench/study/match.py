"""Widen or narrow each arm to another model's parameters or MACs."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from pydantic import JsonValue
from torch import nn

from dccbench.cost.count import add_up, count_parts
from dccbench.errors import InputError
from dccbench.models.mixers.registry import custom_keywords
from dccbench.models.registry import build_model
from dccbench.runtime import processes
from dccbench.spec.files import digest
from dccbench.spec.model import Arguments, ModelSpec
from dccbench.spec.options import DeviceType
from dccbench.spec.study import Point
from dccbench.spec.suite import Suite
from dccbench.study.checks.trial import device_for, is_out_of_reach, placed
from dccbench.study.expand import PlannedArm, arm_of

MAX_WIDTH = 2048
# A width must often be a multiple of the heads, so this many in a row may fail to build.
MOST_SKIPPED = 16
WARN_FROM_GAP = 0.1

log = logging.getLogger(__name__)


def matched(suite: Suite, arms: list[PlannedArm], classes: int, device: DeviceType) -> list[PlannedArm]:
    """Each arm is matched to the named model at its own point of the grid."""
    if not suite.match or not suite.match_entry:
        return arms
    counter = _Counter(suite.match.quantity, classes, device, suite.budget.precision)
    sized: dict[str, tuple[Arguments, int] | None] = {}

    def size_once(model: ModelSpec, size: int, target: int | None) -> tuple[Arguments, int] | None:
        if (key := digest([model.identity(), size, target])) not in sized:
            sized[key] = _sized(counter, model, size, target)
        return sized[key]

    found = []
    for arm in arms:
        reference, size = reference_at(suite, arm.values), arm.budget.image_size
        if not (counted := size_once(reference, size, None)):
            raise InputError(f"{suite.path}: match names {reference.name}, which cannot be counted here.")
        _, target = counted
        with arm.naming_its_file():
            width, count = size_once(arm.model, size, target) or ({}, target)
        if abs(gap := count / target - 1) > WARN_FROM_GAP:
            log.warning(
                "No width brings %s nearer than %+.0f%% to %s.", arm.model.name, 100 * gap, reference.name
            )
        found.append(replace(arm, model=arm.model.with_arguments(width), match_count=target))
    return found


def _sized(
    counter: "_Counter", model: ModelSpec, size: int, target: int | None
) -> tuple[Arguments, int] | None:
    """Return what `_Counter.sized` does, or None if the model cannot be counted here."""
    try:
        return processes.apart_if_a_users(model, partial(counter.sized, model, size, target))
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

    def sized(self, model: ModelSpec, size: int, target: int | None) -> tuple[Arguments, int]:
        """Return the change of width that brings a model nearest to any target, and its count then."""
        count = self._count(model, size)
        if target is None or count == target:
            return {}, count
        own = self._width(model, size)
        first = own if isinstance(own, int) else own[0]

        def change(width: int) -> Arguments:
            """A pyramid keeps its proportions. Unchanged, a model keeps its runs' names."""
            scaled = width if isinstance(own, int) else [max(1, round(each * width / first)) for each in own]
            return {} if width == first else {model.width_argument: cast(JsonValue, scaled)}

        def count_at(width: int) -> int | None:
            with suppress(InputError):
                return self._count(model.with_arguments(change(width)), size)
            return None

        best = change(nearest_width(count_at, first, target))
        return best, self._count(model.with_arguments(best), size)

    def _count(self, model: ModelSpec, size: int) -> int:
        if (key := digest([model.identity(), size])) not in self._counts:
            with placed(built := self._build(model, size), device_for(model, self.device), self.precision):
                cost = add_up(count_parts(built, model.name, size, model.user_code))
            self._counts[key] = getattr(cost, self.quantity)
        return self._counts[key]

    def _width(self, model: ModelSpec, size: int) -> int | list[int]:
        """Return the model's own width, or each stage's."""
        key = model.width_argument
        width: Any = model.arguments.get(key)
        if not width and not model.has_shared_backbone and (named := custom_keywords(model).get(key)):
            width = None if named.default is named.empty else named.default
        if not width and (width := getattr(self._build(model, size), key, None)):
            try:
                self._build(model.with_arguments({key: width}), size)
            except InputError:
                width = None  # an attribute that is no argument
        if isinstance(width, int):
            return width
        if isinstance(width, list | tuple) and all(isinstance(each, int) for each in width):
            return list(width)
        raise InputError(
            f"match changes a model's {key}, and {model.name} has none. In its model file, give its width "
            "under [arguments], and that argument's name as width_argument."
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
