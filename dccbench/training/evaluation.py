"""Score every held-out image exactly once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from dccbench.data.batches import HeldOutBatches
from dccbench.runtime.hardware import autocast, gpu_arithmetic
from dccbench.runtime.memory import is_out_of_memory
from dccbench.runtime.ranks import Ranks
from dccbench.spec.budget import Precision
from dccbench.training.task import DivergedError

BATCH_IMAGES = 128


@dataclass(frozen=True)
class Score:
    top1: float
    top5: float
    evaluated: int
    correct: NDArray[np.bool_]  # at top-1, for each image
    loss: float  # cross-entropy, with no smoothing


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: HeldOutBatches,
    precision: Precision,
    ranks: Ranks,
    micro_batch: int = BATCH_IMAGES,
    on_batch: Callable[[int], None] = lambda images: None,
    make_room: Callable[[], bool] = lambda: False,
) -> Score:
    """`make_room` frees memory if a batch does not fit, and returns whether it could."""
    # Batch-norm statistics differ between ranks, and the first rank's are the ones that get saved.
    for buffer in model.buffers():
        if buffer.is_floating_point():
            ranks.copy_from_first(buffer)
    was_training = model.training
    model.eval()
    # A GPU's time goes on launches, so it takes the largest batch that is known to fit.
    batch_size = micro_batch if ranks.device.type == "cuda" else min(micro_batch, BATCH_IMAGES)
    share = (batch_size, ranks.rank, ranks.count)
    marks = torch.zeros(len(batches), 5, dtype=torch.float64, device=ranks.device)
    for (inputs, labels), indices in zip(batches.share(*share), batches.indices(*share), strict=True):
        with autocast(precision, ranks.device), gpu_arithmetic(precision, ranks.device):
            marks[indices[0] : indices[-1] + 1] = _mark(_logits(model, inputs, make_room), labels)
        on_batch(len(labels))
    model.train(was_training)
    marks = ranks.add_up(marks).cpu()
    top1, top5, evaluated, not_finite = marks[:, :4].sum(dim=0).long().tolist()
    if not_finite:
        raise DivergedError(f"the logits are NaN or infinite for {not_finite} held-out images")
    correct, loss = marks[:, 0].bool().numpy(), marks[:, 4].mean().item()
    return Score(100 * top1 / evaluated, 100 * top5 / evaluated, evaluated, correct, loss)


def _logits(model: nn.Module, inputs: Tensor, make_room: Callable[[], bool]) -> Tensor:
    """One batch is tried again, and not the whole split, since the other ranks would not start over."""
    while True:
        try:
            logits: Tensor = model(inputs).float()
            return logits
        except RuntimeError as error:
            if not (is_out_of_memory(error) and make_room()):
                raise


def _mark(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a row for each image: right at top-1, right at top-5, seen, not finite, and its loss."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    columns = [hits[:, 0], hits.any(dim=1), torch.ones_like(hits[:, 0]), ~logits.isfinite().all(dim=1)]
    return torch.stack([*columns, F.cross_entropy(logits, labels, reduction="none")], dim=1)
