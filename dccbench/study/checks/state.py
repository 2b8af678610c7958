"""Whether a checkpoint holds all that a model's outputs depend on."""

import copy
import inspect
import math
import pickle
import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dccbench.errors import InputError, one_line
from dccbench.spec.passed import global_names, is_library, module_name
from dccbench.study.checks.outputs import TOLERANCES, Tensors, Watched, differences

_FIX = "Keep that in a tensor, with register_buffer."
# Their classes and files keep no state that bears on a score.
_LIBRARIES = ("builtins", "abc", "dccbench", "timm", "torch")


@torch.no_grad()
def check_state(watched: Watched, of_another_seed: Watched, name: str) -> None:
    saved = copy.deepcopy(watched.model.state_dict())
    if others := [key for key, value in saved.items() if not isinstance(value, Tensor)]:
        raise InputError(f"{name}'s {others[0]} is no tensor, so no checkpoint can hold it. {_FIX}")
    try:
        of_another_seed.model.load_state_dict(saved)
    except RuntimeError as error:
        raise InputError(f"{name} cannot load the weights of another seed: {one_line(error)}") from None
    inputs, earlier, other_earlier = (watched.noise(2) for _ in range(3))

    def restored(each: Watched, training: bool, *batches: Tensors) -> Tensors:
        """Return the last batch's outputs. Before each, the model is put back as a checkpoint would."""
        for batch in batches:
            each.model.train().load_state_dict(saved)
            each.model.train(training or batch is not batches[-1])
            outputs = each.outputs(batch)
        return outputs

    for training in (True, False):
        # A cache settles after one call, and an output that is kept to be looked at repeats itself.
        restored(watched, training, inputs)
        before = [value for _, value in _attributes(watched.model)]
        restored(watched, training, inputs)
        for earlier_value, (place, value) in zip(before, _attributes(watched.model), strict=False):
            if not _same(earlier_value, value, watched.device):
                raise InputError(
                    f"{place} changes at each call, and no checkpoint holds it, so {name}'s saved weights "
                    f"would not give its score. {_FIX}"
                )
        own = partial(restored, watched, training, earlier, inputs)
        loaded = partial(restored, of_another_seed, training, other_earlier, inputs)
        if differences(own, loaded, TOLERANCES[watched.device.type]).any():
            raise InputError(
                f"{name} uses something that is not saved with its weights, such as random values or an "
                f"earlier batch, so a loaded model would score differently. {_FIX}"
            )


def _same(before: object, after: object, device: torch.device) -> bool:
    """A GPU's sums are not the same twice."""
    if device.type == "cuda" and isinstance(before, float) and isinstance(after, float):
        return math.isclose(before, after, rel_tol=1e-3)
    return before == after


def _attributes(model: nn.Module) -> Iterator[tuple[str, object]]:
    """Yield each plain value in the modules, and each that the user's classes and functions can reach."""
    scopes: list[tuple[str, object]] = []
    for path, module in model.named_modules():
        own = {key: value for key, value in vars(module).items() if key not in ("_parameters", "_buffers")}
        scopes.append((path or type(module).__name__, own | dict(module.named_buffers(recurse=False))))
    kinds = dict.fromkeys(kind for module in model.modules() for kind in type(module).__mro__)
    scopes += [(kind.__qualname__, kind) for kind in kinds]
    # An installed package's mixer is the user's too.
    files = {kind.__module__ for kind in kinds if kind.__module__.partition(".")[0] not in _LIBRARIES}
    seen = set()
    for start, scope in scopes:  # which grow meanwhile
        for place, value in _values(start, scope):
            if not _is_code(value):
                yield place, value
            elif id(value) not in seen and not isinstance(value, nn.Module):
                seen.add(id(value))
                if (file := module_name(value)) in files or not is_library(file):
                    scopes.append((place, _scope_of(value)))


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)


def _scope_of(code: Any) -> dict[str, object]:
    """Return its attributes and, for a function, its defaults and the variables that it uses from outside."""
    scope = dict(getattr(code, "__dict__", {}))
    if isinstance(function := inspect.unwrap(code), FunctionType):
        scope |= {name: function.__globals__.get(name) for name in global_names(function.__code__)}
        scope |= zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope |= {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
    return scope


def _values(place: str, value: Any, depth: int = 4) -> Iterator[tuple[str, object]]:
    """Yield any code inside this value, and all else in a form that a later change leaves alone."""
    if not depth:
        return
    if _is_code(value):
        yield place, value
    elif isinstance(value, CellType):
        with suppress(ValueError):  # not yet assigned
            yield from _values(place, value.cell_contents, depth)
    elif isinstance(value, torch.Generator | random.Random):
        yield place, value.getstate() if isinstance(value, random.Random) else value.get_state().tolist()
    elif isinstance(value, Tensor):
        yield place, float(value.detach().to_dense().mul(1).abs().double().nan_to_num(0, 0).sum())
    elif isinstance(value, list | tuple | set | deque):
        yield place, len(value)
        for index, item in enumerate(value):
            yield from _values(f"{place}[{index}]", item, depth - 1)
    elif members := value if isinstance(value, dict) else getattr(value, "__dict__", None):
        keys = [key for key in members if not str(key).startswith("__")]
        yield place, len(keys)
        for key in keys:
            yield from _values(f"{place}.{key}", members[key], depth - 1)
    else:
        with suppress(Exception):  # such as a lock or an open file
            yield place, value if isinstance(value, float) and math.isfinite(value) else pickle.dumps(value)
