"""Score a trained model on a data set's held-out split."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from dccbench.analysis.load import TrainedModel
from dccbench.data.batches import HeldOutBatches
from dccbench.data.classes import WORDNET_ID, imagenet_names, numbered
from dccbench.data.dataset import open_held_out
from dccbench.data.splits import Source
from dccbench.errors import InputError
from dccbench.models.registry import IMAGENET_CLASSES
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.training.evaluation import Score, evaluate
from dccbench.training.task import RunFailedError

log = logging.getLogger(__name__)


def score(
    trained: TrainedModel,
    data: str,
    device: torch.device,
    workers: int | None,
    on_progress: Callable[[int, int], None],
) -> Score:
    """`on_progress` gets the images scored so far, and the total."""
    source = open_held_out(data)
    split = source.held_out.relabelled(outputs_for(source, trained, data))
    if source.resized_to:
        log.warning(
            "%s was resized to %d px, so the originals may score differently.", data, source.resized_to
        )
    workers = hardware.default_workers(device) if workers is None else workers
    batches = HeldOutBatches(split, trained.preprocessing, device, workers)
    done = 0

    def on_batch(images: int) -> None:
        nonlocal done
        done += images
        on_progress(done, len(split))

    try:
        return evaluate(
            trained.model.to(device), batches, trained.precision, Ranks(device), on_batch=on_batch
        )
    except RunFailedError as error:
        raise InputError(f"these weights cannot be scored: {error}. Give other weights.") from None


def outputs_for(source: Source, trained: TrainedModel, data: str) -> NDArray[np.int64]:
    """Return the model's output for each of the data's classes. Every output competes, used or not."""
    classes, outputs = source.classes, trained.classes
    if (
        outputs is None
        and trained.class_count == IMAGENET_CLASSES
        and all(map(WORDNET_ID.fullmatch, classes))
    ):
        outputs = tuple(imagenet_names())
    if classes == outputs:
        return np.arange(len(classes))
    one_side_has_no_names = outputs is None or numbered(trained.class_count) in (classes, outputs)
    if one_side_has_no_names and len(classes) == trained.class_count:
        if classes != numbered(len(classes)) or outputs:
            log.warning("The classes cannot be matched by name, so %s's are taken in sorted order.", data)
        return np.arange(len(classes))
    output_of = {name: output for output, name in enumerate(outputs or ())}
    for label in np.unique(source.held_out.labels).tolist():
        if classes[label] not in output_of:
            raise InputError(
                f"{data}: its {len(classes)} classes are not the {trained.class_count} that these weights "
                f"know, which lack {classes[label]!r}. Give the data that they were trained on."
            )
    return np.array([output_of.get(name, -1) for name in classes])
