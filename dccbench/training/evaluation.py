"""Score every held-out image exactly once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dccbench.data.batches import HeldOutBatches
from dccbench.spec.budget import Precision
from dccbench.training.hardware import autocast
from dccbench.training.ranks import Ranks
from dccbench.training.task import RunFailedError

BATCH_IMAGES = 128


@dataclass(frozen=True)
class Score:
    top1: float
    top5: float
    evaluated: int


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: HeldOutBatches,
    precision: Precision,
    ranks: Ranks,
    micro_batch: int = BATCH_IMAGES,
    on_batch: Callable[[int], None] = lambda images: None,
) -> Score:
    # Batch-norm statistics differ between ranks, and the first rank's are the ones that get saved.
    for buffer in model.buffers():
        if buffer.is_floating_point():
            ranks.copy_from_first(buffer)
    was_training = model.training
    model.eval()
    totals = torch.zeros(4, dtype=torch.int64, device=ranks.device)
    for inputs, labels in batches.share(min(micro_batch, BATCH_IMAGES), ranks.rank, ranks.count):
        with autocast(precision, ranks.device):
            totals += _tally(model(inputs).float(), labels)
        on_batch(len(labels))
    model.train(was_training)
    top1, top5, evaluated, not_finite = ranks.add_up(totals).tolist()
    if not_finite:
        raise RunFailedError(f"the logits are NaN or infinite for {not_finite} held-out images")
    return Score(100 * top1 / evaluated, 100 * top5 / evaluated, evaluated)


def _tally(logits: Tensor, labels: Tensor) -> Tensor:
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    rows = [hits[:, 0], hits.any(dim=1), torch.ones_like(hits[:, 0]), ~logits.isfinite().all(dim=1)]
    return torch.stack(rows).sum(dim=1)
