"""Score a trained model on a data set's held-out split."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dccbench.analysis.class_order import ClassOrder, choose_order, usual_orders
from dccbench.analysis.load import TrainedModel
from dccbench.data.batches import HeldOutBatches
from dccbench.data.dataset import open_held_out
from dccbench.data.splits import Source
from dccbench.errors import InputError
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.spec.run import DataSpec
from dccbench.training.evaluation import Score, evaluate
from dccbench.training.task import RunFailedError

log = logging.getLogger(__name__)

# How many standard errors another class order must be ahead by, before it is mentioned.
CLEAR_LEAD = 3


@dataclass(frozen=True)
class Scorer:
    """One test set, opened once for any number of models. `class_order` is the user's, if they gave one."""

    data: str
    source: Source
    class_order: str | None
    device: torch.device
    workers: int

    @classmethod
    def open(
        cls,
        data: str,
        class_order: str | None,
        device: torch.device,
        workers: int | None,
        trained_on: Sequence[DataSpec] = (),
    ) -> Self:
        """`trained_on` has the data of the runs that will be scored."""
        source = open_held_out(data, test=any(spec.scored_on_test for spec in trained_on))
        if any(isinstance(spec.validation, float) for spec in trained_on):
            log.warning(
                "This run is a search's trial: its recorded score is on a slice of the training split. "
                "Choosing among trials by this one would bias the result."
            )
        if size := source.resized_to:
            log.warning("%s was resized to %d px, so the originals may score differently.", data, size)
        workers = hardware.default_workers(device) if workers is None else workers
        return cls(data, source, class_order, device, workers)

    def score(
        self, trained: TrainedModel, on_progress: Callable[[int, int], None]
    ) -> tuple[Score, ClassOrder]:
        """`on_progress` gets the images scored so far, and the total."""
        order = choose_order(self.source, trained, self.data, self.class_order)
        split = self.source.held_out.relabelled(order.outputs)
        batches = HeldOutBatches(split, trained.preprocessing, self.device, self.workers)
        predicted: list[Tensor] = []

        def note(model: object, inputs: object, logits: Tensor) -> None:
            predicted.append(logits.argmax(dim=1))
            on_progress(sum(map(len, predicted)), len(split))

        try:
            with trained.model.register_forward_hook(note):
                score = evaluate(
                    trained.model.to(self.device), batches, trained.precision, Ranks(self.device)
                )
        except RunFailedError as error:
            raise InputError(f"these weights cannot be scored: {error}. Give other weights.") from None
        if order.name != "names":
            self._warn_of_a_better_order(trained, order, torch.cat(predicted).cpu().numpy())
        return score, order

    def _warn_of_a_better_order(
        self, trained: TrainedModel, used: ClassOrder, predicted: NDArray[np.int64]
    ) -> None:
        def right(order: ClassOrder) -> NDArray[np.bool_]:
            return np.equal(order.outputs[self.source.held_out.labels], predicted)

        best = max([used, *usual_orders(self.source, trained)], key=lambda order: int(right(order).sum()))
        lead, differing = right(best).sum() - right(used).sum(), (right(best) != right(used)).sum()
        # McNemar's test, which a handful of images cannot pass however plain the case.
        if lead > CLEAR_LEAD * math.sqrt(differing) or 2 * lead >= len(predicted):
            log.warning(
                "top-1 is %.2f in the class order %r, but %.2f with --class-order %s. "
                "The weights were probably trained in that order.",
                100 * right(used).mean(),
                used.name,
                100 * right(best).mean(),
                best.name,
            )
