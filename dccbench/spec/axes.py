"""Read `--set`, and the axes of a grid or a search, from flags and from a suite's tables."""

import json
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from dccbench.errors import InputError, suggest
from dccbench.spec.budget import Budget
from dccbench.spec.files import parse_value, split_settings, validate
from dccbench.spec.model import refuse_suite_keys
from dccbench.spec.study import Axes, Point, Search

MAX_AXIS_VALUES = 100
# A model that chose one of these for itself would no longer have the others' budget.
_NOT_SEARCHED = ("image_size", "batch_size", "epochs", "steps", "precision")
_OWN_FLAGS = {
    "data": "--data",
    "model": "--models",
    "models": "--models",
    "seed": "--seeds",
    "seeds": "--seeds",
}


def read_settings(settings: Sequence[str]) -> dict[str, Any]:
    several = "To try several values, use --grid {key}=V1,V2."
    values = {}
    for key, text in _texts("--set", settings, several).items():
        values[key] = parse_value(text, f"--set {key}")
        if values[key] == text and "," in text and "[" not in text and key not in ("mean", "std"):
            raise InputError(
                f"--set {key}={text}: give one value, with a point for decimals. {several.format(key=key)}"
            )
    return values


def read_axis_flags(flag: str, settings: Sequence[str]) -> dict[str, Any]:
    """Return what the suite's table of the same name would hold."""
    table = {}
    for key, text in _texts(flag, settings, f"Give its values together: {flag} {{key}}=V1,V2.").items():
        origin = f"{flag} {key}"
        whole = parse_value(text, origin)
        if not isinstance(whole, list) and key != "validation":
            whole = parse_value(f"[{text}]", origin)
            if not isinstance(whole, list):
                whole = [parse_value(item.strip(), origin) for item in text.split(",") if item.strip()]
        table[key] = whole
    return table


def check_grid(table: Mapping[str, Any], budget: Budget, origin: object) -> Axes:
    """A key that is not the budget's is an argument of the models."""
    for key in table.keys() - Budget.model_fields.keys():
        _refuse_own_flag(key, origin)
        if near := get_close_matches(key, Budget.model_fields, n=1, cutoff=0.8):
            raise InputError(f"{origin}: unknown key {key!r}. Did you mean {near[0]!r}?")
        refuse_suite_keys(origin, {key: None})
    return {key: _axis(key, values, budget, origin) for key, values in table.items()}


def check_search(table: Mapping[str, Any], budget: Budget, origin: object) -> dict[str, Any]:
    """Return the table with its axes in order."""
    axes = {}
    for key in sorted(table.keys() - {"validation"}):
        if key in _NOT_SEARCHED:
            raise InputError(f"{origin}: every model must have the same {key}. Put it in a grid instead.")
        if key not in Budget.model_fields:
            fix = suggest(key, [*Budget.model_fields, "validation"], "Search a budget key, such as lr.")
            raise InputError(f"{origin}: unknown key {key!r}. {fix}")
        axes[key] = _axis(key, table[key], budget, origin)
        if not all(isinstance(value, int | float) for value in axes[key]):
            raise InputError(f"{origin}: only numbers can be searched. Put {key} in a grid instead.")
    share = {key: table[key] for key in table.keys() - axes.keys()}
    validate(Search, {"axes": axes, **share}, origin)
    return axes | share


def budget_part(point: Point) -> Point:
    return {key: value for key, value in point.items() if key in Budget.model_fields}


def _texts(flag: str, settings: Sequence[str], fix: str) -> dict[str, str]:
    texts = {}
    for written, text in split_settings(flag, settings):
        key = written.removeprefix("budget.")
        _refuse_own_flag(key, flag)
        if key in texts:
            raise InputError(f"{flag} {key} is given twice. {fix.format(key=key)}")
        texts[key] = text
    return texts


def _refuse_own_flag(key: str, origin: object) -> None:
    if key in _OWN_FLAGS:
        raise InputError(f"{origin} {key}: use {_OWN_FLAGS[key]} for this.")


def _axis(key: str, values: Any, budget: Budget, origin: object) -> tuple[Any, ...]:
    """Neither the order of the values nor 0 against 0.0 may make another study."""
    if not isinstance(values, list) or not values:
        raise InputError(f"{origin}: {key} should be a list of one or more values, not {values!r}.")
    if len(values) > MAX_AXIS_VALUES:
        raise InputError(f"{origin}: {key} has {len(values)} values. The limit is {MAX_AXIS_VALUES}.")
    if key in Budget.model_fields:
        values = [budget.at({key: value}, origin).model_dump(mode="json")[key] for value in values]
    try:
        by_text = {json.dumps(value, sort_keys=True, allow_nan=False): value for value in values}
    except (TypeError, ValueError):
        raise InputError(f"{origin}: {key} takes finite numbers, text or lists, not {values!r}.") from None
    if all(isinstance(value, int | float) for value in values):
        return tuple(sorted(by_text.values()))
    return tuple(by_text[text] for text in sorted(by_text))
