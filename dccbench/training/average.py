"""The exponential moving average (EMA) of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightAverage:
    """Averages the parameters and batch norm's statistics. With a decay of 0 it holds and does nothing."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        # Any other buffer may be a count, or a mask of infinities.
        statistics = {
            name: buffer
            for name, buffer in model.named_buffers()
            if name.endswith(("running_mean", "running_var"))
        }
        own = dict(model.named_parameters()) | statistics if decay else {}
        self._decay = decay
        self._own = list(own.values())
        self._averages = {name: tensor.detach().clone() for name, tensor in own.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return self._averages

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, average in self._averages.items():
            average.copy_(state[name])

    @torch.no_grad()
    def update(self) -> None:
        if self._own:
            torch._foreach_lerp_(list(self._averages.values()), self._own, 1 - self._decay)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """The values change places, not the tensors, whose addresses a CUDA graph holds."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for own, average in zip(self._own, self._averages.values(), strict=True):
            kept = own.clone()
            own.copy_(average)
            average.copy_(kept)
