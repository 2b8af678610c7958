"""What a model does with the global random generators: seed them, or draw noise of its own."""

import logging
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from timm.layers import DropPath
from torch import nn

from dccbench.errors import InputError

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)

log = logging.getLogger(__name__)


def _states() -> dict[str, bytes]:
    """By the call that seeds each."""
    on_gpu = {"torch.cuda.manual_seed": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    of_torch = {"torch.manual_seed": torch.get_rng_state()} | on_gpu
    return {call: state.numpy().tobytes() for call, state in of_torch.items()} | {
        "numpy.random.seed": pickle.dumps(np.random.get_state()),
        "random.seed": pickle.dumps(random.getstate()),
    }


@contextmanager
def drawing() -> Iterator[list[str]]:
    """Afterwards, the list names the generators that were drawn from."""
    before = _states()
    drawn: list[str] = []
    yield drawn
    drawn += [call for call, state in _states().items() if before.get(call, state) != state]


def check_seeds(first_step: Callable[[int], object], name: str) -> None:
    """A generator that two seeds leave in the same state has been seeded again."""
    first_step(0)
    first = _states()
    first_step(1)
    for call in (call for call, state in _states().items() if first.get(call) == state):
        problem = f"{name} sets a global seed with {call}, so every seed would"
        if call == "torch.manual_seed":
            raise InputError(
                f"{problem} get the same weights or noise. Remove it, or use a torch.Generator of its own."
            )
        log.warning("%s draw the same numbers from that generator. Use a generator of its own.", problem)


def own_noise(model: nn.Module) -> tuple[str, ...]:
    """Name the noise of a model that draws some. A dropout that is called as a function shows no rate."""
    highest: dict[str, float] = {}
    for module in model.modules():
        kind = "drop path" if isinstance(module, DropPath) else "dropout"
        highest[kind] = max(highest.get(kind, 0), _rate(module))
    rates = tuple(f"{kind} {rate:.2g}" for kind, rate in highest.items() if rate)
    return rates or ("dropout or other noise",)


def _rate(module: nn.Module) -> float:
    if isinstance(module, DropPath):
        return module.drop_prob
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout
    return module.p if isinstance(module, _DROPOUTS) else 0
