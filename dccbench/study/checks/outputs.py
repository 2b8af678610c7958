"""Run a model's mixers on random tokens, and tell a change in their outputs from rounding."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dccbench.errors import InputError
from dccbench.models.backbone import MixerNet, PlacedMixer
from dccbench.models.custom.mixer import check_shape
from dccbench.runtime.state import seed_everything

# The relative change that rounding cannot explain. A GPU may be in half precision.
TOLERANCES = {"cpu": 1e-4, "cuda": 2e-2}
# A change counts if it is this many times that between two calls on the same input.
_ABOVE_JITTER = 10

# One for each watched part.
Tensors = list[Tensor]


class Watched:
    """Each mixer is run alone, since beside the residual a fault may be too small to see.

    A network that does not show its mixers is watched whole.
    """

    def __init__(self, model: nn.Module, image_size: int, classes: int) -> None:
        self.model, self._classes = model, classes
        self.mixers = mixers_of(model)
        self._parts = self.mixers or [PlacedMixer(model, (3, image_size, image_size), 0)]

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def noise(self, images: int) -> Tensors:
        return [torch.randn(images, *part.shape).to(self.device) for part in self._parts]

    def outputs(self, inputs: Tensors, seed: int = 0) -> Tensors:
        """The seed is for any noise that the model draws."""
        seed_everything(seed, 1, 0)
        outputs = []
        for part, given in zip(self._parts, inputs, strict=True):
            output = part.module(given.clone())
            if self.mixers:
                check_shape(part.module, given, output)
            else:
                check_logits(output, len(given), self._classes)
            outputs.append(output.double())
        return outputs


def mixers_of(model: nn.Module) -> list[PlacedMixer]:
    return model.mixers() if isinstance(model, MixerNet) else []


def check_logits(logits: object, images: int, classes: int) -> None:
    if not isinstance(logits, Tensor) or logits.shape != (images, classes):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"for {images} images and {classes} classes it returns {found}. Return the logits alone."
        )
    if classes > 1 and logits.min() > 0 and (logits.float().sum(dim=1) - 1).abs().max() < 1e-5:
        raise InputError(
            "it returns probabilities, and the loss would take their softmax again. Return logits."
        )


def differences(first: Callable[[], Tensors], second: Callable[[], Tensors], tolerance: float) -> Tensor:
    """Return whether each output differs between the two calls."""

    def distances(call: Callable[[], Tensors]) -> Tensor:
        pairs = zip(call(), expected, strict=True)
        return torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs])

    expected = first()
    if not (differs := (changed := distances(second)) > tolerance).any():
        return differs
    return differs & (changed > _ABOVE_JITTER * distances(first).nan_to_num())
