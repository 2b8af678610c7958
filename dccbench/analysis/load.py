"""Rebuild a trained network, with the preprocessing that it was trained for."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from torch import nn

from dccbench.analysis.class_order import Head
from dccbench.data.batches import Preprocessing
from dccbench.data.framing import Framing
from dccbench.errors import InputError
from dccbench.models.registry import build_model, resolve_model
from dccbench.models.weights import build_with_checkpoint
from dccbench.models.weights.published import IMAGENET_SIZE, fetch_published, tagged_name, timm_config
from dccbench.models.weights.same_network import run_beside
from dccbench.records.folder import WEIGHTS, StoredRun, read_run
from dccbench.records.mixer_copy import MIXER_COPY, as_trained
from dccbench.records.privacy import storable
from dccbench.records.scores import OutsideWeights
from dccbench.spec.budget import Precision
from dccbench.spec.model import ModelSpec
from dccbench.spec.run import DataSpec
from dccbench.spec.suite import load_suite
from dccbench.training.behaviour import gives_the_same_outputs

# By architecture, where its authors' code scores on another central share than the imagenet suite does.
AUTHORS_EVAL_CROP = {"t2t_vit": 0.9, "vitae": 0.9}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    """A model with its weights.

    `weights` says which set in `file` was loaded, and `other_weights` names the others.
    """

    model: nn.Module
    preprocessing: Preprocessing
    head: Head
    file: Path
    weights: str
    other_weights: tuple[str, ...] = ()
    precision: Precision = "fp32"
    data: DataSpec | None = None  # of its run
    outside: OutsideWeights | None = None  # where it was not opened as a run


def load_model(folder: Path, model_file: str | None = None) -> nn.Module:
    """Return a finished run's network at its own size, on the CPU and in eval mode.

    `timm.data.resolve_model_data_config(model)` gives the run's preprocessing, and
    `model.pretrained_cfg["label_names"]` its classes. No code in a run folder is run unasked, so a run
    with a mixer of your own needs its `model_file`.
    """
    trained = from_run(Path(folder).expanduser(), model_file)
    model, framing = trained.model, trained.preprocessing.framing
    # The rest of what timm set describes its own published weights.
    inherited = getattr(model, "pretrained_cfg", {})
    config = {key: inherited[key] for key in ("architecture", "first_conv", "classifier") if key in inherited}
    config |= {
        "input_size": (3, *framing.shape),
        "fixed_input_size": True,
        "crop_pct": framing.centre_share,
        "crop_mode": framing.mode,
        "interpolation": framing.interpolation,
        "mean": trained.preprocessing.mean,
        "std": trained.preprocessing.std,
        "num_classes": trained.head.outputs,
        "label_names": list(trained.head.classes or ()),
    }
    vars(model).update(pretrained_cfg=config, default_cfg=config)
    return model


def from_run(folder: Path, model_file: str | None, image_size: int | None = None) -> TrainedModel:
    run = read_run(folder)
    if not run or not run.result:
        raise InputError(f"{folder}: not a finished run. Give a folder under runs/ that has a result.json.")
    spec = run.spec
    if not (model_spec := model_of(run, model_file) if model_file else spec.model):
        kept = f", or the run's copy, {folder / MIXER_COPY}" if (folder / MIXER_COPY).is_dir() else ""
        raise InputError(
            f"{model_file}: not the model that {folder.name} trained. Give that one, unedited{kept}."
        )
    preprocessing = _run_preprocessing(run, image_size)
    trained = _load(model_spec, preprocessing, spec.data.classes, folder / WEIGHTS, None, is_compared=True)
    _check_outputs(run, model_spec)
    return replace(trained, weights=WEIGHTS, precision=run.result.precision, data=spec.data)


def _check_outputs(run: StoredRun, model: ModelSpec) -> None:
    if gives_the_same_outputs(run.folder, run.spec, model) is False:
        raise InputError(
            f"{model.name} no longer computes what it did when {run.folder.name} was trained. "
            "Restore its code and libraries."
        )


def model_of(run: StoredRun, reference: str) -> ModelSpec | None:
    """Return the run's model if `reference` is that one. Of a user's model, it need only supply the code."""
    trained = run.spec.model
    given = as_trained(resolve_model(str(reference), run.spec.budget.image_size), [run.folder])
    if not (trained.user_code and given.user_code):
        return given if given.identity() == trained.identity() else None
    if given.user_code.name != trained.user_code.name:
        return None
    model = trained.with_source_of(given.user_code)
    is_unedited = given.user_code.sha256 == trained.user_code.sha256
    return model if is_unedited or gives_the_same_outputs(run.folder, run.spec, model) else None


def from_checkpoint(
    reference: str, checkpoint: Path, image_size: int | None, set_name: str | None
) -> TrainedModel:
    """A file does not say how it was trained, so the run beside it, timm or the authors' code does."""
    checkpoint, size = checkpoint.expanduser(), image_size or IMAGENET_SIZE
    if run := run_beside(checkpoint):
        preprocessing = _run_preprocessing(run, image_size)
    elif config := timm_config(named := resolve_model(reference, size)):
        preprocessing = _timm_preprocessing(config, image_size)
    else:
        budget = load_suite("imagenet").budget
        crop = AUTHORS_EVAL_CROP.get(named.architecture, budget.eval_crop)
        preprocessing = Preprocessing.of(budget.model_copy(update={"image_size": size, "eval_crop": crop}))
    spec = resolve_model(reference, preprocessing.framing.size)
    trained = _load(spec, preprocessing, run.spec.data.classes if run else None, checkpoint, set_name)
    if run:
        # At another size, a model file may give other arguments.
        _check_outputs(run, resolve_model(reference, run.spec.budget.image_size))
    name = storable(checkpoint.name) + f" ({trained.weights})" * bool(trained.other_weights)
    outside = OutsideWeights(model=spec, name=name, origin="run" if run else "file")
    return replace(trained, data=run.spec.data if run else None, outside=outside)


def from_pretrained(reference: str) -> TrainedModel:
    """A name with no tag means timm's default weights, as it does in timm."""
    spec = resolve_model(reference, IMAGENET_SIZE)
    config = timm_config(spec)
    published = fetch_published(
        spec.model_copy(update={"architecture": tagged_name(config)}) if config else spec
    )
    source = {"file": str(published.path), "custom_load": False}
    model: Any = timm.create_model(published.name, pretrained=True, pretrained_cfg_overlay=source).eval()
    classes = tuple(ImageNetInfo(infer_imagenet_subset(model) or "").label_names())
    return TrainedModel(
        model,
        _timm_preprocessing(model.pretrained_cfg, None),
        Head(len(classes), classes),
        published.path,
        published.name,
        outside=OutsideWeights(model=spec, name=published.name, origin="timm"),
    )


def _run_preprocessing(run: StoredRun, image_size: int | None) -> Preprocessing:
    budget = run.spec.input_budget
    return Preprocessing.of(budget.model_copy(update={"image_size": image_size or budget.image_size}))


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


def _load(
    spec: ModelSpec,
    preprocessing: Preprocessing,
    classes: tuple[str, ...] | None,
    file: Path,
    set_name: str | None,
    *,
    is_compared: bool = False,
) -> TrainedModel:
    """`is_compared` says that `spec` is known to be the network of the run beside the file."""
    framing = preprocessing.framing
    build = functools.partial(build_model, spec, img_size=framing.shape if framing.width else framing.size)
    with torch.random.fork_rng(devices=[]):
        model, loaded = build_with_checkpoint(
            build,
            spec,
            file,
            None if classes is None else len(classes),
            set_name,
            None if is_compared else {},
        )
    if loaded.other_classes:
        raise InputError(
            f"{file}: its head has {loaded.other_classes} classes, unlike its run. Give the right file."
        )
    if loaded.resized:
        log.info("%s was trained at another size, and is resized to %d px.", file, framing.size)
    head = Head(cast(int, model.num_classes), classes)
    return TrainedModel(model.eval(), preprocessing, head, file, loaded.set_name, loaded.other_sets)
