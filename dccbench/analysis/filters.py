"""Read a trained model's Fourier filters, and measure how much its gates depend on the image."""

import copy
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from dccbench.models.mixers.fourier import DynamicCircularConv, FourierMixer, GlobalFilter
from dccbench.records.spectrum import Gates, LayerGate, LayerSpectrum

SHOWN_CHANNELS = 8
STORED_DIGITS = 5

# Gives the held-out inputs and labels afresh at each call.
Batches = Callable[[], Iterable[tuple[Tensor, Tensor]]]


def fourier_mixers(model: nn.Module) -> dict[str, FourierMixer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, FourierMixer)}


def gated_mixers(model: nn.Module) -> dict[str, DynamicCircularConv]:
    return {
        name: each for name, each in fourier_mixers(model).items() if isinstance(each, DynamicCircularConv)
    }


@torch.no_grad()
def filters(model: nn.Module, image: Tensor | None) -> list[LayerSpectrum]:
    """Return α·G for one input (1, 3, S, S), or G alone."""
    gates = {} if image is None else _forward(model, image)[1]
    layers = []
    for name, mixer in fourier_mixers(model).items():
        weight = _complex(mixer.complex_weight) * gates.get(name, 1)
        shown = weight.flatten(0, 1).T[:SHOWN_CHANNELS]
        real, imag = (tuple(map(_rounded, part)) for part in (shown.real, shown.imag))
        layers.append(LayerSpectrum(grid=mixer.grid, real=real, imag=imag))
    return layers


@torch.no_grad()
def measure_gates(model: nn.Module, batches: Batches) -> Gates:
    right, seen = [], []
    for inputs, labels in batches():
        logits, gates = _forward(model, inputs)
        right.append(logits.argmax(dim=1) == labels)
        seen.append(gates)
    by_layer = {name: torch.cat([gates[name] for gates in seen]) for name in gated_mixers(model)}
    frozen = _with_fixed_gates(model, {name: gate.mean(dim=0) for name, gate in by_layer.items()})
    right_frozen = [frozen(inputs).argmax(dim=1) == labels for inputs, labels in batches()]
    images = sum(map(len, right))
    return Gates(
        images=images,
        layers=tuple(map(summarise_gate, by_layer.values())),
        top1=100 * int(torch.cat(right).sum()) / images,
        top1_frozen=100 * int(torch.cat(right_frozen).sum()) / images,
    )


def summarise_gate(gate: Tensor) -> LayerGate:
    """Take a complex gate (images, C)."""
    power = gate.abs().square().mean(dim=0).clamp(min=torch.finfo(torch.float32).tiny)
    variance = (gate - gate.mean(dim=0)).abs().square().mean(dim=0)
    return LayerGate(
        rms=float(power.mean().sqrt()),
        variation=float((variance.sum() / power.sum()).sqrt()),
        variation_by_channel=_rounded((variance / power).sqrt()),
    )


def _forward(model: nn.Module, inputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits, and each layer's complex gate (B, C)."""
    names = {mixer: name for name, mixer in gated_mixers(model).items()}
    gates = {}

    def note(mixer: DynamicCircularConv, arguments: tuple[Tensor]) -> None:
        gates[names[mixer]] = _complex(mixer._gain(*arguments))

    hooks = [mixer.register_forward_pre_hook(note) for mixer in names]
    try:
        return model(inputs), gates
    finally:
        for hook in hooks:
            hook.remove()


def _with_fixed_gates(model: nn.Module, gates: dict[str, Tensor]) -> nn.Module:
    """A gate that does not vary is part of the filter, which leaves GFNet's mixer."""
    fixed = copy.deepcopy(model)
    for name, mixer in gated_mixers(model).items():
        static = GlobalFilter(mixer.dim, mixer.grid).to(mixer.complex_weight.device)
        static.complex_weight.copy_(torch.view_as_real(_complex(mixer.complex_weight) * gates[name]))
        fixed.set_submodule(name, static)
    return fixed


def _complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.contiguous())


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{value:.{STORED_DIGITS}g}") for value in values.tolist())
