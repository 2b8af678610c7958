"""One optimiser step on a global batch. Nothing here reads a value back from the device."""

import copy
import gc
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dccbench.errors import InputError, one_line
from dccbench.kernels.choice import FourierFilter
from dccbench.models.mixers.fourier import FourierMixer
from dccbench.runtime.hardware import autocast
from dccbench.runtime.memory import is_out_of_memory
from dccbench.runtime.ranks import Ranks
from dccbench.spec.budget import ADAMW, Budget, Precision
from dccbench.training.average import WeightAverage
from dccbench.training.graph import CaptureError, GraphedPasses, NoRoomError
from dccbench.training.optimiser import Optimiser

# A CPU cannot be asked whether a batch fits. The cap is fixed so that results do not depend on free memory.
CPU_ACTIVATION_BYTES = 2**31

# One that was only a default is dropped if it fails. One that was asked for fails the run.
FastPath = bool | Literal["if it works"]

log = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """Of the whole batch. The norm is before clipping, and not finite where fp16's scaler skips the step."""

    loss: Tensor
    grad_norm: Tensor


class Stepper:
    def __init__(
        self,
        model: nn.Module,
        budget: Budget,
        precision: Precision,
        ranks: Ranks,
        *,
        micro_batch: int,
        compiled: FastPath,
        cuda_graph: FastPath = False,
        on_triton_by_default: Sequence[FourierFilter] = (),
        on_step: Callable[[Tensor, Tensor], None] = lambda inputs, targets: None,
    ) -> None:
        """`on_step` gets each batch once, and may be captured with the step."""
        self.model = model
        self.precision = precision
        self.micro_batch = micro_batch
        self.optimiser = Optimiser(model, budget)
        self.average = WeightAverage(model, budget.ema_decay)
        self._budget = budget
        self._ranks = ranks
        self.scaler = self._new_scaler()
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._micro_batch_that_fits: int | None = None
        self._must_compile, self._must_graph = compiled is True, cuda_graph is True
        self._on_triton_by_default = on_triton_by_default
        self._compiled_loss: Callable[[Tensor, Tensor], Tensor] | None = None
        if compiled:
            # Each earlier run's graphs would count against the limit on recompiling.
            torch.compiler.reset()
            self._compiled_loss = torch.compile(self._share_of_loss, dynamic=False)
        self._on_step = on_step
        # Ranks add up their gradients before the update, and other optimisers may read values back.
        captures_update = cuda_graph and ranks.count == 1 and budget.optimizer == ADAMW
        self._graphs_lr = torch.zeros((), device=ranks.device) if captures_update else None
        self._graph = self._new_graph() if cuda_graph else None

    def _new_graph(self) -> GraphedPasses:
        return GraphedPasses(self._accumulate, None if self._graphs_lr is None else self._whole_step)

    @property
    def is_compiled(self) -> bool:
        return self._compiled_loss is not None

    @property
    def replays_graph(self) -> bool:
        return self._graph is not None and self._graph.is_captured

    def mixer_backends(self) -> tuple[str, ...]:
        device = self._ranks.device
        mixers = [module for module in self.model.modules() if isinstance(module, FourierMixer)]
        with autocast(self.precision, device):
            return tuple(sorted({mixer.backend_for(torch.empty(0, device=device)) for mixer in mixers}))

    def state_dict(self) -> dict[str, Any]:
        return {"micro_batch_that_fits": self._micro_batch_that_fits}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._micro_batch_that_fits = state["micro_batch_that_fits"]
        self.micro_batch = min(self.micro_batch, self._micro_batch_that_fits or self.micro_batch)

    def __call__(self, inputs: Tensor, targets: Tensor, lr: float) -> StepResult:
        """Train on this rank's part of the batch."""
        if self._graph and self._graphs_lr is not None:
            self._graphs_lr.fill_(lr)
        values = self.compute_gradients(inputs, targets)
        if self._graph and self._graph.holds_whole_step:
            return StepResult(*values)
        self._on_step(inputs, targets)
        return StepResult(values, self.update_weights(lr))

    def _whole_step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss and the gradients' norm. This runs only to be captured."""
        assert self._graphs_lr is not None
        loss = self._accumulate(inputs, targets)
        self._on_step(inputs, targets)
        with self.optimiser.capturable():
            return torch.stack([loss, self.update_weights(self._graphs_lr)])

    def compute_gradients(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the whole batch's loss. A graph of the whole step goes on to the update."""
        return self._add_up_ranks(self._accumulate_within_memory(inputs, targets))

    def update_weights(self, lr: float | Tensor) -> Tensor:
        """Return the gradients' norm before clipping."""
        self.optimiser.prepare_step(lr)
        self.scaler.unscale_(self.optimiser.inner)
        grad_norm = nn.utils.get_total_norm(self._gradients())
        if self._budget.clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._budget.clip_norm, grad_norm)
        self.scaler.step(self.optimiser.inner)
        self.scaler.update()
        self.average.update()
        return grad_norm

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _share_of_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with autocast(self.precision, inputs.device):
            logits = self.model(inputs)
        return F.cross_entropy(logits.float(), targets, reduction="sum") / self._budget.batch_size

    def _accumulate_within_memory(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Trying again is safe, since no weight changes until this has returned."""
        while True:
            try:
                return self._accumulate_fastest(inputs, targets)
            except Exception as error:
                if not is_out_of_memory(error) or (self.micro_batch == 1 and not self._graph):
                    raise
            if not self.release_graph():
                self.micro_batch = math.ceil(len(inputs) / (2 * self._parts(inputs)))
                self._micro_batch_that_fits = self.micro_batch
                log.warning("Out of memory: accumulating the batch %d images at a time.", self.micro_batch)
                torch.cuda.empty_cache()

    def release_graph(self) -> bool:
        """Give back a graph's memory, which is closed to all else. Return whether there was one."""
        if not self._graph:
            return False
        if self._must_graph:
            raise InputError(
                "out of memory with a CUDA graph. Launch again with --no-cuda-graph or a smaller "
                "--micro-batch."
            )
        log.warning("Out of memory: going on without a CUDA graph.")
        self._drop_graph()
        self.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        return True

    def _accumulate_fastest(self, inputs: Tensor, targets: Tensor) -> Tensor:
        try:
            return (self._graph or self._accumulate)(inputs, targets)
        except Exception as error:
            in_capture = isinstance(error, CaptureError)
            cause = str(error) if in_capture and not error.__cause__ else one_line(error.__cause__ or error)
            has_no_room = isinstance(error, NoRoomError)
            if is_out_of_memory(error) or not (in_capture or self._on_triton_by_default or self.is_compiled):
                raise
        if in_capture:
            self._drop_graph()
            path, flag, was_asked_for = "a CUDA graph", "--no-cuda-graph", self._must_graph
        elif self._on_triton_by_default:
            for layer in self._on_triton_by_default:
                layer.use("auto")
            self._on_triton_by_default = ()
            path, flag, was_asked_for = "Triton", "", False
        else:
            self._compiled_loss = None
            path, flag, was_asked_for = "torch.compile", "--no-compile", self._must_compile
        self._graph = self._graph and self._new_graph()
        # If the plainer step fails too, the fault is the model's own, and that error is the one to show.
        loss = self._accumulate_fastest(inputs, targets)
        if was_asked_for:
            raise InputError(f"this model cannot run with {path} ({cause}). Launch again with {flag}.")
        log.log(logging.INFO if has_no_room else logging.WARNING, "Going on without %s (%s).", path, cause)
        return loss

    def _drop_graph(self) -> None:
        """A capture that failed within the update has left the scaler waiting for the rest of it."""
        self._graph = None
        state, self.scaler = self.scaler.state_dict(), self._new_scaler()
        self.scaler.load_state_dict(state)

    def _new_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self._ranks.device.type, enabled=self.precision == "fp16")

    def _parts(self, inputs: Tensor) -> int:
        return math.ceil(len(inputs) / self.micro_batch)

    def _accumulate(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.model.zero_grad()
        parts = self._parts(inputs)
        total = inputs.new_zeros(())
        for part in zip(inputs.tensor_split(parts), targets.tensor_split(parts), strict=True):
            loss = (self._compiled_loss or self._share_of_loss)(*part)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def _add_up_ranks(self, loss: Tensor) -> Tensor:
        """One all-reduce after the backward pass, which leaves each rank free to split its batch."""
        if self._ranks.count == 1:
            return loss
        # Views in memory's order. A graph writes to these very tensors, so they are filled and not replaced.
        gradients = [gradient.as_strided([gradient.numel()], [1]) for gradient in self._gradients()]
        flat = self._ranks.add_up(torch.cat([loss[None], *gradients]))
        torch.split_with_sizes_copy(flat[1:], [len(gradient) for gradient in gradients], out=gradients)
        return flat[0].clone()  # a view would keep all the gradients alive until the loss is read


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
