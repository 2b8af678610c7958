"""Name the values in which budgets, networks or the points of a grid differ."""

import json
from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from dccbench.spec.study import Point

# Each of these moves with the keys after it, so it is named only where it differs by itself.
_FOLLOWS = {
    **dict.fromkeys(("min_lr", "warmup_lr"), ("lr",)),
    **dict.fromkeys(("warmup_epochs", "warmup_steps"), ("epochs", "steps")),
}


def value_text(value: JsonValue) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def key_text(key: str) -> str:
    return "learning rate" if key == "lr" else key


def values_text(values: Mapping[str, JsonValue]) -> str:
    return ", ".join(f"{key} = {value_text(value)}" for key, value in values.items())


def differing(own: Point, peers: Sequence[Point]) -> Point:
    """Return those of its own values that some peer does not share."""

    def differs(key: str, peer: Point) -> bool:
        alike_in_the_lead = all(peer.get(lead) == own.get(lead) for lead in _FOLLOWS.get(key, ()))
        return alike_in_the_lead and peer.get(key) != own[key]

    return {k: value for k, value in own.items() if value is not None and any(differs(k, p) for p in peers)}
