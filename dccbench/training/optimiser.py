"""The optimiser, by timm's name for it, with its no-decay list, and the learning rate of each step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from timm.optim import create_optimizer_v2, get_optimizer_info, list_optimizers
from torch import Tensor, nn

from dccbench.errors import InputError, suggest
from dccbench.spec.budget import ADAMW, Budget

_TABLES_AND_TOKENS = ("pos_embed", "cls_token", "dist_token", "relative_position_bias_table")
# The keys of a parameter group that the budget and the step set, and no checkpoint.
_SETTINGS = {"params", "lr", "weight_decay", "betas", "eps"}
_GROUP = "group"


def undecayed_names(model: nn.Module) -> set[str]:
    """Biases, norms, position tables, class tokens and what a module exempts. Filters and gates decay."""
    return _always_undecayed(model) | exempted_names(model)


def exempted_names(model: nn.Module) -> set[str]:
    """Those that are undecayed only by their own mark, or by an inner module's `no_weight_decay()`."""
    declared = {
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        for name in getattr(module, "no_weight_decay", set)()
    }
    marked = (
        name
        for name, each in model.named_parameters()
        if name in declared or getattr(each, "_no_weight_decay", False)
    )
    return set(marked) - _always_undecayed(model)


def _always_undecayed(model: nn.Module) -> set[str]:
    declared: set[str] = getattr(model, "no_weight_decay", set)()
    return {
        name
        for name, parameter in model.named_parameters()
        # A complex bias is stored as pairs, so its shape alone does not show that it is one.
        if parameter.ndim <= 1 or name in declared or name.endswith(("bias", *_TABLES_AND_TOKENS))
    }


def non_matrix_names(model: nn.Module) -> set[str]:
    """Complex numbers as real pairs, biases and position tables, whose axes map no inputs to outputs."""
    return {
        name
        for name, parameter in model.named_parameters()
        if name.endswith(("bias", *_TABLES_AND_TOKENS))
        or (
            parameter.shape[-1:] == (2,)
            and not isinstance(
                model.get_submodule(name.rpartition(".")[0]), nn.Linear | nn.Conv1d | nn.Conv2d
            )
        )
    }


class Optimiser:
    """One of timm's optimisers, which sees whatever is no matrix as a vector.

    Muon, Adafactor and others would otherwise orthogonalise or factor a filter's real and imaginary parts.
    """

    def __init__(self, model: nn.Module, budget: Budget) -> None:
        # AdamW treats each element alike, and its stored moments have their parameters' shapes.
        flattened = set() if budget.optimizer == ADAMW else non_matrix_names(model)
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        given = {
            name: nn.Parameter(each.detach().as_strided([each.numel()], [1])) if name in flattened else each
            for name, each in trained.items()
        }
        self._vectors = [(given[name], each) for name, each in trained.items() if name in flattened]
        undecayed = undecayed_names(model)
        groups = [
            {
                "params": [p for name, p in given.items() if (name in undecayed) == spared],
                "weight_decay": decay,
            }
            for spared, decay in ((False, budget.weight_decay), (True, 0.0))
        ]
        self.inner = create_optimizer_v2(groups, budget.optimizer, lr=budget.lr, **_arguments(budget))
        if not any(each.is_cuda for each in trained.values()):
            # Each step would ask any GPU whether it is capturing a graph, and so take one in exclusive mode.
            for check in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
                setattr(getattr(self.inner, "_base_optimizer", self.inner), check, lambda: None)

    def prepare_step(self, lr: float | Tensor) -> None:
        """Call this once the gradients are whole."""
        for vector, parameter in self._vectors:
            gradient = parameter.grad
            vector.grad = None if gradient is None else gradient.as_strided([gradient.numel()], [1])
        for group in self.inner.param_groups:
            group["lr"] = lr

    @contextmanager
    def capturable(self) -> Iterator[None]:
        """Fused AdamW computes the same either way, but warns of a capturable step that is not captured."""
        for group in self.inner.param_groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group in self.inner.param_groups:
                group["capturable"] = False

    def state_dict(self) -> dict[str, Any]:
        """The moments by parameter, and the counters that some optimisers keep in their groups."""
        state = self.inner.state_dict()
        moments = {
            f"{index}.{key}": value for index, own in state["state"].items() for key, value in own.items()
        }
        return moments | {
            f"{_GROUP}{index}.{key}": value
            for index, group in enumerate(state["param_groups"])
            for key, value in group.items()
            if key not in _SETTINGS and isinstance(value, int | float | Tensor)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_owner: dict[str, dict[str, Any]] = defaultdict(dict)
        for path, value in state.items():
            owner, _, key = path.partition(".")
            by_owner[owner][key] = value.clone() if isinstance(value, Tensor) else value
        fresh = self.inner.state_dict()
        groups = [group | by_owner.pop(f"{_GROUP}{n}", {}) for n, group in enumerate(fresh["param_groups"])]
        moments = {int(index): own for index, own in by_owner.items()}
        self.inner.load_state_dict(fresh | {"state": moments, "param_groups": groups})


def _arguments(budget: Budget) -> dict[str, Any]:
    """The budget's betas and epsilon serve every optimiser that has them. The rest are timm's defaults."""
    name = budget.optimizer.removeprefix("lookahead_")
    if name not in list_optimizers():
        fix = suggest(name, map(str, list_optimizers()), "timm.optim.list_optimizers() gives the names.")
        raise InputError(f"unknown optimizer {budget.optimizer!r}. {fix}")
    info = get_optimizer_info(name)
    # Adan alone has a third, whose default is 0.99.
    betas = (budget.beta1, budget.beta2, 0.99)[: info.num_betas]
    arguments = {"betas": betas, "eps": budget.adam_eps, "momentum": budget.beta1}
    return arguments | {"fused": True} if budget.optimizer == ADAMW else arguments


def learning_rate(budget: Budget, step: int, warmup_steps: int, steps: int) -> float:
    """Rise in a line to `lr` at the first step after the warm-up, then follow half a cosine to `min_lr`."""
    if step < warmup_steps:
        return budget.warmup_lr + (budget.lr - budget.warmup_lr) * step / warmup_steps
    decayed = (step - warmup_steps) / (steps - warmup_steps)
    return budget.min_lr + (budget.lr - budget.min_lr) * (1 + math.cos(math.pi * decayed)) / 2
