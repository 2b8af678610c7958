"""Whether every weight that the model uses is trained, and every one that it counts is used."""

import logging
import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from dccbench.errors import InputError
from dccbench.study.checks.outputs import mixers_of

SHAKE_STD = 0.02
NAMES_SHOWN = 3

log = logging.getLogger(__name__)


def refuse_untrainable(model: nn.Module) -> None:
    if names := [name for name, parameter in model.named_parameters() if parameter.is_complex()]:
        raise InputError(f"{names[0]} is complex, which fused AdamW cannot train. Store it as real pairs.")
    registered = set(model.parameters())
    for module in model.modules():
        for name, value in (dict(module.named_buffers(recurse=False)) | vars(module)).items():
            if not any(each.requires_grad and each not in registered for each in _leaves_in(value)):
                continue
            where = f"{type(module).__name__}.{name}"
            if isinstance(value, Tensor):
                raise InputError(
                    f"{where} is a plain tensor, so it would never be trained. Use nn.Parameter."
                )
            raise InputError(
                f"{where} keeps layers in a plain {type(value).__name__}, so they would never be trained, "
                "saved or counted. Use nn.ModuleList or nn.ParameterList."
            )


def _leaves_in(value: object, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_leaf:
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves_in(item, depth - 1)


@torch.no_grad()
def shake(model: nn.Module) -> None:
    """A layer that starts at zero would hide whatever is before it, until training had moved it."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.abs().sum() <= parameter.numel() * SHAKE_STD / 10:
            parameter.add_(torch.randn_like(parameter), alpha=SHAKE_STD)


def check_gradients(model: nn.Module, logits: Tensor, name: str) -> None:
    if _parameters_behind(logits) - set(model.parameters()):
        raise InputError(
            f"{name} uses weights that it does not own, which would never be trained. Create each layer in "
            "__init__, and assign each nn.Parameter as it is, with no arithmetic or .to() after it."
        )
    # Large, so that fp16's gradients do not round to zero.
    logits.backward(100 * torch.randn_like(logits))
    # Elsewhere, a gradient of zero is most often a ReLU that these two images did not reach.
    in_mixers = {parameter for mixer in mixers_of(model) for parameter in mixer.module.parameters()}
    idle = {
        key: parameter.numel()
        for key, parameter in model.named_parameters()
        if parameter.requires_grad
        and (parameter.grad is None or (parameter in in_mixers and not parameter.grad.any()))
    }
    if idle:
        log.warning(
            "%s has %s parameters that get no gradient, yet are counted: %s. "
            "Look for an unused layer, detach(), or a hard threshold such as > or round().",
            name,
            f"{sum(idle.values()):,}",
            _some(re.sub(r"^blocks\.\d+\.", "", key) for key in idle),
        )


def _parameters_behind(output: Tensor) -> set[nn.Parameter]:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {leaf for node in seen if isinstance(leaf := getattr(node, "variable", None), nn.Parameter)}


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:NAMES_SHOWN]) + (" and more" if distinct[NAMES_SHOWN:] else "")
