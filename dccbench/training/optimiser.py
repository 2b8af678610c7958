"""AdamW with its no-decay list, and the learning rate of each step."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from dccbench.spec.budget import Budget

_TABLES_AND_TOKENS = ("pos_embed", "cls_token", "dist_token", "relative_position_bias_table")


def undecayed_names(model: nn.Module) -> set[str]:
    """Biases, norms, positional embeddings and class tokens. Fourier filters and the gate are decayed."""
    declared: set[str] = getattr(model, "no_weight_decay", set)()
    return {
        name
        for name, parameter in model.named_parameters()
        # A complex bias is stored as pairs, so its shape alone does not show that it is one.
        if parameter.ndim <= 1 or name in declared or name.endswith(("bias", *_TABLES_AND_TOKENS))
    }


def make_optimiser(model: nn.Module, budget: Budget) -> torch.optim.AdamW:
    undecayed = undecayed_names(model)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [
        {
            "params": [p for name, p in trained.items() if name not in undecayed],
            "weight_decay": budget.weight_decay,
        },
        {"params": [p for name, p in trained.items() if name in undecayed], "weight_decay": 0.0},
    ]
    betas = (budget.beta1, budget.beta2)
    return torch.optim.AdamW(groups, lr=budget.lr, betas=betas, eps=budget.adam_eps, fused=True)


class Moments:
    """The part of an optimiser that training changes. The rest comes from the budget."""

    def __init__(self, optimiser: torch.optim.Optimizer) -> None:
        self._optimiser = optimiser

    def state_dict(self) -> dict[str, Tensor]:
        by_index = self._optimiser.state_dict()["state"]
        return {f"{index}.{name}": moment for index, own in by_index.items() for name, moment in own.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        by_index: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, moment in state.items():
            index, _, name = key.partition(".")
            by_index[int(index)][name] = moment.clone()
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": dict(by_index)})


def learning_rate(budget: Budget, step: int, warmup_steps: int, steps: int) -> float:
    """Rise in a line to `lr` at the first step after the warm-up, then follow half a cosine to `min_lr`."""
    if step < warmup_steps:
        return budget.warmup_lr + (budget.lr - budget.warmup_lr) * step / warmup_steps
    decayed = (step - warmup_steps) / (steps - warmup_steps)
    return budget.min_lr + (budget.lr - budget.min_lr) * (1 + math.cos(math.pi * decayed)) / 2
