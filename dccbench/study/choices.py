"""What a search has chosen for an arm, in words."""

from typing import TYPE_CHECKING

from dccbench.records.study import Arm, Choice
from dccbench.spec.study import Point

if TYPE_CHECKING:
    from dccbench.study.expand import PlannedArm

ALL_DIVERGED = "every trial diverged, so nothing was chosen. Search lower learning rates"


def arm_text(arm: "Arm | PlannedArm") -> str:
    return f"{arm.model.name} at {_values_text(arm.values)}" if arm.values else arm.model.name


def choice_text(arm: Arm, choice: Choice) -> str:
    if not choice.setting:
        return (
            f"{arm_text(arm)}: {'no choice until all its trials end' if choice.is_waiting else ALL_DIVERGED}."
        )
    edge = f" That is at the edge of the values for {' and '.join(choice.edges)}: widen the search."
    return f"{arm_text(arm)}: chose {_values_text(choice.setting.values)}.{edge if choice.edges else ''}"


def _values_text(values: Point) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())
