"""Refuse an optimiser that cannot train here, or whose state a checkpoint would not bring back."""

import copy
import json
import warnings

import torch
from torch import Tensor, nn

from dccbench.errors import InputError, one_line
from dccbench.runtime.state import isolated_torch_state, seed_everything
from dccbench.spec.budget import ADAMW, Budget
from dccbench.training.optimiser import Optimiser

# Past the sixth, where Lookahead and RAdam first change what they do.
STEPS_BEFORE, STEPS_AFTER = 7, 7


def check_optimiser(budget: Budget) -> None:
    """Train a few layers with and without a break, and require the same bits."""
    if budget.optimizer == ADAMW:
        return
    try:
        with isolated_torch_state(), warnings.catch_warnings(action="ignore"):
            is_exact = _resumes_exactly(budget)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"optimizer {budget.optimizer!r} cannot be trained here ({one_line(error)}). Use another."
        ) from None
    if not is_exact:
        raise InputError(
            f"optimizer {budget.optimizer!r} keeps state that a checkpoint does not bring back, so a resumed "
            "run would differ from an unbroken one. Use another."
        )


def _resumes_exactly(budget: Budget) -> bool:
    seed_everything(0, 0, 0)
    unbroken = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 8))
    optimiser = Optimiser(unbroken, budget)
    if optimiser.inner.state_dict().keys() != {"state", "param_groups"}:
        return False  # such as Kron's own generator, which matters only after hundreds of steps
    _train(unbroken, optimiser, range(STEPS_BEFORE))
    resumed = copy.deepcopy(unbroken)
    restored = Optimiser(resumed, budget)
    restored.load_state_dict(
        {
            key: value if isinstance(value, Tensor) else json.loads(json.dumps(value))
            for key, value in optimiser.state_dict().items()
        }
    )
    for pair in ((unbroken, optimiser), (resumed, restored)):
        _train(*pair, range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER))
    return all(map(torch.equal, unbroken.parameters(), resumed.parameters()))


def _train(model: nn.Module, optimiser: Optimiser, steps: range) -> None:
    for step in steps:
        seed_everything(0, 1 + step, 0)
        model.zero_grad()
        model(torch.randn(4, 4, 3, 3)).square().mean().backward()
        optimiser.prepare_step(1e-2 / (1 + step))
        optimiser.inner.step()
