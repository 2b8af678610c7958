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
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dccbench.errors import InputError, one_line
from dccbench.models.custom.imports import PACKAGE_PREFIX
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
        before = dict(_attributes(watched.model))
        restored(watched, training, inputs)
        for place, value in _attributes(watched.model):
            if not _same(before.get(place), value, watched.device):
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
    """Yield each plain value in the modules, in the user's classes, and in the user's files."""
    for path, module in model.named_modules():
        own = {key: value for key, value in vars(module).items() if key not in ("_parameters", "_buffers")}
        yield from _values(path or type(module).__name__, own | dict(module.named_buffers(recurse=False)))
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    for kind in (kind for kind in kinds if kind.__module__.partition(".")[0] not in _LIBRARIES):
        yield from _values(kind.__qualname__, dict(vars(kind)))
        if inspect.isfunction(forward := vars(kind).get("forward")):
            yield from _values(f"{kind.__qualname__}'s file", inspect.unwrap(forward).__globals__)


def _values(place: str, value: Any, depth: int = 4) -> Iterator[tuple[str, object]]:
    """Yield what stands for each value inside this one, in a form that a later change leaves alone."""
    is_library = isinstance(value, ModuleType) and not value.__name__.startswith(PACKAGE_PREFIX)
    if not depth or is_library or callable(value):
        return
    if isinstance(value, torch.Generator | random.Random):
        yield place, value.getstate() if isinstance(value, random.Random) else value.get_state().tolist()
    elif isinstance(value, Tensor):
        yield place, float(value.detach().to_dense().mul(1).abs().double().nan_to_num(0, 0).sum())
    elif isinstance(value, list | tuple | set | deque):
        yield place, len(value)
        for index, item in enumerate(value):
            yield from _values(f"{place}[{index}]", item, depth - 1)
    elif members := value if isinstance(value, dict) else getattr(value, "__dict__", None):
        for key, item in members.items():
            if not str(key).startswith("__"):
                yield from _values(f"{place}.{key}", item, depth - 1)
    else:
        with suppress(Exception):  # such as a lock or an open file
            yield place, value if isinstance(value, float) and math.isfinite(value) else pickle.dumps(value)
