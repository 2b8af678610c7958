"""Score stored weights on a data set's held-out split, with the preprocessing that they were trained for."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from torch import nn

from dccbench.data.batches import HeldOutBatches, Preprocessing
from dccbench.data.classes import WORDNET_ID, imagenet_names, numbered
from dccbench.data.dataset import open_held_out
from dccbench.data.framing import Framing
from dccbench.data.splits import Source
from dccbench.errors import InputError, one_line
from dccbench.models.registry import ARCHITECTURES, IMAGENET_CLASSES, build_model, resolve_model
from dccbench.models.weights import checkpoint_classes, load_checkpoint
from dccbench.records.folder import WEIGHTS, read_run
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.spec.budget import Precision
from dccbench.spec.model import ModelSpec
from dccbench.spec.suite import load_suite
from dccbench.training.evaluation import Score, evaluate
from dccbench.training.task import RunFailedError

log = logging.getLogger(__name__)

DEFAULT_SIZE = 224


@dataclass(frozen=True)
class TrainedModel:
    """A model with its weights. `classes` names its outputs, where they are known."""

    model: nn.Module
    preprocessing: Preprocessing
    class_count: int
    classes: tuple[str, ...] | None = None
    precision: Precision = "fp32"


def from_run(folder: Path, model_file: str | None) -> TrainedModel:
    run = read_run(folder)
    if not run or not run.result:
        raise InputError(f"{folder}: not a finished run. Give a folder under runs/ that has a result.json.")
    spec = run.spec
    model_spec = resolve_model(model_file, spec.budget.image_size) if model_file else spec.model
    if model_spec.identity() != spec.model.identity():
        raise InputError(f"{model_file}: not the model that {folder.name} trained. Give that one, unedited.")
    model = _load(model_spec, spec.budget.image_size, len(spec.data.classes), folder / WEIGHTS)
    return TrainedModel(
        model, Preprocessing.of(spec.budget), len(spec.data.classes), spec.data.classes, run.result.precision
    )


def from_checkpoint(reference: str, checkpoint: Path, image_size: int | None) -> TrainedModel:
    """A file does not say how it was trained, so the run beside it, timm or the imagenet suite does."""
    classes = None
    if checkpoint.name == WEIGHTS and (run := read_run(checkpoint.parent)):
        budget = run.spec.budget.model_copy(update={"image_size": image_size or run.spec.budget.image_size})
        preprocessing, classes = Preprocessing.of(budget), run.spec.data.classes
    elif config := _timm_config(resolve_model(reference, image_size or DEFAULT_SIZE)):
        preprocessing = _timm_preprocessing(config, image_size)
    else:
        budget = load_suite("imagenet").budget.model_copy(update={"image_size": image_size or DEFAULT_SIZE})
        preprocessing = Preprocessing.of(budget)
    framing = preprocessing.framing
    spec = resolve_model(reference, framing.size)
    class_count = len(classes) if classes else checkpoint_classes(spec, checkpoint) or IMAGENET_CLASSES
    model = _load(spec, framing.shape if framing.width else framing.size, class_count, checkpoint)
    return TrainedModel(model, preprocessing, class_count, classes)


def from_pretrained(reference: str) -> TrainedModel:
    spec = resolve_model(reference, DEFAULT_SIZE)
    config = _timm_config(spec)
    if not config or not any(config.get(place) for place in ("hf_hub_id", "url", "file")):
        raise InputError(f"timm has no pretrained weights for {reference}. Give --checkpoint FILE.")
    if spec.arguments and not _is_stock(spec):
        raise InputError(
            f"{reference} is not timm's {spec.architecture} as published, so --pretrained would fetch "
            "another network's weights. Give --checkpoint FILE."
        )
    if (subset := infer_imagenet_subset(config)) is None:
        raise InputError(f"{reference}: its pretrained weights have no ImageNet head. Choose ones that do.")
    try:
        model = timm.create_model(spec.architecture, pretrained=True)
    except Exception as error:  # the Hub's client raises its own types, which change between releases
        raise InputError(
            f"{reference}: its weights could not be fetched ({one_line(error)}). "
            "Check the network, or give --checkpoint FILE."
        ) from None
    classes = tuple(ImageNetInfo(subset).label_names())
    return TrainedModel(model, _timm_preprocessing(config, None), len(classes), classes)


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


def _timm_config(spec: ModelSpec) -> dict[str, Any] | None:
    if spec.mixer or spec.architecture in ARCHITECTURES:
        return None
    try:
        config = timm.models.get_pretrained_cfg(spec.architecture)
    except RuntimeError:
        tagged = timm.list_pretrained(f"{spec.architecture.partition('.')[0]}.*")
        fix = f"Try {', '.join(tagged[:3])}." if tagged else "Leave the tag out."
        raise InputError(f"{spec.architecture}: timm has no weights with this tag. {fix}") from None
    return config.to_dict() if config else None


def _timm_preprocessing(pretrained_config: dict[str, Any], image_size: int | None) -> Preprocessing:
    config = resolve_data_config({"img_size": image_size}, pretrained_config)
    _, height, width = config["input_size"]
    framing = Framing(
        height,
        config["crop_pct"],
        interpolation=config["interpolation"],
        mode=config["crop_mode"],
        width=None if width == height else width,
        border_colour=tuple(config["mean"]),
    )
    return Preprocessing(framing, tuple(config["mean"]), tuple(config["std"]))


def _is_stock(spec: ModelSpec) -> bool:
    """Whether a model file's arguments only restate timm's defaults. A head count shows in no shape."""

    def structure(model: nn.Module) -> list[object]:
        settings = [
            {
                key: value
                for key, value in vars(module).items()
                if isinstance(value, int | float | str | tuple)
            }
            for module in model.modules()
        ]
        return [settings, {key: tensor.shape for key, tensor in model.state_dict().items()}]

    own = build_model(spec, num_classes=IMAGENET_CLASSES, img_size=DEFAULT_SIZE)
    stock = spec.model_copy(update={"arguments": {}})
    return structure(own) == structure(
        build_model(stock, num_classes=IMAGENET_CLASSES, img_size=DEFAULT_SIZE)
    )


def _load(spec: ModelSpec, image_size: int | tuple[int, int], class_count: int, weights: Path) -> nn.Module:
    model = build_model(spec, num_classes=class_count, img_size=image_size)
    if load_checkpoint(model, spec, weights).head_replaced:
        raise InputError(f"{weights}: its head is not for {class_count} classes. Give the right file.")
    return model
