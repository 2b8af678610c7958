"""Score stored weights on a data set's held-out split, with the preprocessing that they were trained for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from dccbench.data.batches import HeldOutBatches, Preprocessing
from dccbench.data.dataset import open_dataset
from dccbench.errors import InputError
from dccbench.models.checkpoint import checkpoint_classes, load_checkpoint
from dccbench.models.registry import build_model, resolve_model
from dccbench.records.folder import WEIGHTS, read_run
from dccbench.spec.budget import Precision
from dccbench.spec.model import ModelSpec
from dccbench.spec.suite import load_suite
from dccbench.training import hardware
from dccbench.training.evaluation import Score, evaluate
from dccbench.training.ranks import Ranks


@dataclass(frozen=True)
class Subject:
    """A model with its weights. `classes` names its outputs, where they are known."""

    model: nn.Module
    preprocessing: Preprocessing
    class_count: int
    classes: tuple[str, ...] | None = None
    precision: Precision = "fp32"


def from_run(folder: Path, model_file: str | None) -> Subject:
    run = read_run(folder)
    if not run or not run.result:
        raise InputError(f"{folder}: not a finished run. Give a folder under runs/ that has a result.json.")
    spec = run.spec
    model_spec = resolve_model(model_file, spec.budget.image_size) if model_file else spec.model
    if model_spec.identity() != spec.model.identity():
        raise InputError(f"{model_file}: not the model that {folder.name} trained. Give that one, unedited.")
    model = _load(model_spec, spec.budget.image_size, len(spec.data.classes), folder / WEIGHTS)
    return Subject(
        model, Preprocessing.of(spec.budget), len(spec.data.classes), spec.data.classes, run.result.precision
    )


def from_checkpoint(reference: str, checkpoint: Path, image_size: int) -> Subject:
    """The authors' files were all evaluated as the imagenet suite evaluates."""
    spec = resolve_model(reference, image_size)
    class_count = checkpoint_classes(spec, checkpoint) or 1000
    budget = load_suite("imagenet").budget.model_copy(update={"image_size": image_size})
    return Subject(_load(spec, image_size, class_count, checkpoint), Preprocessing.of(budget), class_count)


def score(
    subject: Subject,
    data: str,
    device: torch.device,
    workers: int | None,
    on_batch: Callable[[int, int], None],
) -> Score:
    dataset = open_dataset(data)
    classes = dataset.spec.classes
    if len(classes) != subject.class_count or subject.classes not in (None, classes):
        raise InputError(
            f"{data}: its {len(classes)} classes are not the {subject.class_count} that these weights know. "
            "Give the data that they were trained on."
        )
    workers = hardware.default_workers(device) if workers is None else workers
    batches = HeldOutBatches(dataset.held_out, subject.preprocessing, device, workers)
    return evaluate(
        subject.model.to(device),
        batches,
        subject.precision,
        Ranks(device),
        on_batch=lambda images: on_batch(images, len(dataset.held_out)),
    )


def _load(spec: ModelSpec, image_size: int, class_count: int, weights: Path) -> nn.Module:
    model = build_model(spec, num_classes=class_count, img_size=image_size)
    if load_checkpoint(model, spec, weights).head_replaced:
        raise InputError(f"{weights}: its head is not for {class_count} classes. Give the right file.")
    return model
