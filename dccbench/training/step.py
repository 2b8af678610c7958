"""One optimiser step on a global batch. Nothing here reads a value back from the device."""

import copy
import logging
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dccbench.runtime.hardware import autocast
from dccbench.runtime.ranks import Ranks
from dccbench.spec.budget import Budget, Precision
from dccbench.training.graph import GraphedPasses
from dccbench.training.optimiser import make_optimiser

# A CPU cannot be asked whether a batch fits. The cap is fixed so that results do not depend on free memory.
CPU_ACTIVATION_BYTES = 2**31

log = logging.getLogger(__name__)


class Stepper:
    def __init__(
        self,
        model: nn.Module,
        budget: Budget,
        precision: Precision,
        ranks: Ranks,
        *,
        micro_batch: int,
        compiled: bool,
        cuda_graph: bool = False,
    ) -> None:
        self.model = model
        self.precision = precision
        self.micro_batch = micro_batch
        self.optimiser = make_optimiser(model, budget)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=precision == "fp16")
        self._budget = budget
        self._ranks = ranks
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._loss: Callable[[Tensor, Tensor], Tensor] = self._share_of_loss
        if compiled:
            # Each earlier run's graphs would count against the limit on recompiling.
            torch.compiler.reset()
            self._loss = torch.compile(self._share_of_loss, dynamic=False)
        # The all-reduce, the rate and the scaler's decisions stay outside the graph, free to change.
        self._graph = GraphedPasses(self._accumulate) if cuda_graph else None

    @property
    def replays_graph(self) -> bool:
        return self._graph is not None and self._graph.is_captured

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> Tensor:
        """Train on this rank's part of the batch, and return the mean loss of the whole batch."""
        loss = self._add_up_ranks(self._accumulate_within_memory(inputs, targets))
        if self._budget.clip_norm:
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self._parameters, self._budget.clip_norm)
        for group in self.optimiser.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return loss

    def _share_of_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with autocast(self.precision, inputs.device):
            logits = self.model(inputs)
        return F.cross_entropy(logits.float(), targets, reduction="sum") / self._budget.batch_size

    def _accumulate_within_memory(self, inputs: Tensor, targets: Tensor) -> Tensor:
        while True:
            try:
                return (self._graph or self._accumulate)(inputs, targets)
            except torch.OutOfMemoryError:
                if self.micro_batch == 1 and not self._graph:
                    raise
            if self._graph:
                # A graph never gives its memory back, and evaluation would need some.
                self._graph = None
                log.warning("Out of memory: going on without a CUDA graph.")
            else:
                self.micro_batch = math.ceil(len(inputs) / (2 * self._parts(inputs)))
                log.warning("Out of memory: accumulating the batch %d images at a time.", self.micro_batch)
            torch.cuda.empty_cache()

    def _parts(self, inputs: Tensor) -> int:
        return math.ceil(len(inputs) / self.micro_batch)

    def _accumulate(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.optimiser.zero_grad()
        parts = self._parts(inputs)
        total = inputs.new_zeros(())
        for part in zip(inputs.tensor_split(parts), targets.tensor_split(parts), strict=True):
            loss = self._loss(*part)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def _add_up_ranks(self, loss: Tensor) -> Tensor:
        """One all-reduce after the backward pass, which leaves each rank free to split its batch."""
        if self._ranks.count == 1:
            return loss
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        flat = self._ranks.add_up(torch.cat([loss[None], *(gradient.flatten() for gradient in gradients)]))
        totals = flat[1:].split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(
            gradients, [total.view_as(old) for total, old in zip(totals, gradients, strict=True)]
        )
        return flat[0]


def cpu_micro_batch(model: nn.Module, image_size: int) -> int:
    """Return how many images' activations fit under the cap."""
    probe = copy.deepcopy(model).train()

    def saved_bytes(images: int) -> int:
        sizes = {}

        def note(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            probe(torch.zeros(images, 3, image_size, image_size))
        return sum(sizes.values())

    # The difference leaves out the weights, which are saved too.
    return max(2, CPU_ACTIVATION_BYTES // max(1, saved_bytes(3) - saved_bytes(2)))
