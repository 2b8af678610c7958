"""Whether each of a model's arguments reaches it as it was meant."""

import re
import weakref
from collections.abc import Callable
from typing import NoReturn

from torch import nn

from dccbench.errors import InputError, suggest
from dccbench.models.custom.builder import expects
from dccbench.models.mixers.registry import bundled_keywords, custom_keywords
from dccbench.spec.model import ModelSpec

_NO_TEXT = re.compile(r"true|false|[-+]?\.?\d[\d.]*(e[-+]?\d+)?", re.IGNORECASE)


def refuse_quoted(spec: ModelSpec) -> None:
    """As text, "false" would turn a flag on, and "2" would equal no number."""
    named = custom_keywords(spec)
    for key, value in (spec.arguments | (spec.user_code.arguments if spec.user_code else {})).items():
        if isinstance(value, str) and _NO_TEXT.fullmatch(value) and not expects(named.get(key), str):
            raise InputError(
                f"{spec.name}'s {key} is the text {value!r}. Write {value.lower()}, without quotes. "
                "If your code takes text there, annotate it as str."
            )


def refuse_swallowed(spec: ModelSpec, build: Callable[[ModelSpec], nn.Module]) -> None:
    """Many published classes end in **kwargs that they never read, where a misspelt key is lost."""
    if not (code := spec.user_code):
        return
    named = custom_keywords(spec).keys() | bundled_keywords(spec)
    for key in code.arguments if spec.has_shared_backbone else spec.arguments:
        if key not in named and _is_dropped(spec, key, build):
            raise InputError(f"{code.name} takes {key!r} and ignores it. {suggest(key, named, 'Remove it.')}")


def _is_dropped(spec: ModelSpec, key: str, build: Callable[[ModelSpec], nn.Module]) -> bool:
    """Whether the model is built without using this argument's value, or keeping it for later."""
    given = {key: _Unusable()}
    kept = weakref.ref(given[key])
    try:
        _model = build(
            spec.with_arguments({}, given) if spec.has_shared_backbone else spec.with_arguments(given)
        )
    except InputError:
        return False
    given.clear()
    return kept() is None


class _Unusable:
    """What any object allows, this refuses too."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError

    __bool__ = __eq__ = __hash__ = __str__ = _refuse
