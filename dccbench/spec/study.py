"""The keys that make a suite a study. docs/studies.md describes them."""

import itertools
from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from dccbench.spec.files import Items, Spec

# Each key with the values that it takes.
Axes = dict[str, Items[JsonValue]]
# One value for each key of some axes.
Point = dict[str, JsonValue]


def points(axes: Axes) -> list[Point]:
    """With no axes there is one point, which changes nothing."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


class Search(Spec):
    """Every model's trials: each combination of these budget values, which are in rising order."""

    axes: Axes
    # The share of the training split that scores them, where the data has no split of its own for that.
    validation: float = Field(default=0.1, gt=0, le=0.5)


class Match(Spec):
    """The model whose count the others are brought to."""

    macs: str | None = None
    params: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.macs is None) == (self.params is None):
            raise ValueError("give exactly one of macs and params")
        return self

    @property
    def quantity(self) -> Literal["macs", "params"]:
        return "params" if self.macs is None else "macs"

    @property
    def model(self) -> str:
        return self.macs or self.params or ""


class Contrast(Spec):
    """The sum of these models' scores, each times its weight. Above zero, what is named first is better."""

    question: str
    name: str
    weights: dict[str, float] = Field(min_length=2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if abs(sum(self.weights.values())) > 1e-6 or not all(self.weights.values()):
            raise ValueError("the weights must add up to 0, as {a = 1, b = -1} does, and none may be 0")
        return self


class Questions(Spec):
    """What the report asks of a study's runs. None of it decides which runs there are."""

    # Every other model is compared with each of these.
    against: Items[str] = ()
    contrasts: Items[Contrast] = ()
    # In points of top-1. A difference whose interval lies within it counts as none.
    margin: float | None = Field(default=None, gt=0, le=100)
