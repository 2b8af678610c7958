"""Check a run's weights against its record: a head count or a second residual shows in no tensor's shape."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dccbench.errors import InputError
from dccbench.models.registry import build_model
from dccbench.records.folder import WEIGHTS, StoredRun, file_sha256, read_run
from dccbench.records.formats import Planned
from dccbench.records.mixer_copy import as_trained
from dccbench.spec.model import ModelSpec


def run_beside(weights: Path) -> StoredRun | None:
    """Return the run that wrote this file, if the file is still in its folder or is a link to there."""
    for path in (weights, weights.resolve()):
        is_ours = (path.parent / Planned.FILE_NAME).exists()  # other programs write a result.json too
        if is_ours and (path.name == WEIGHTS or path.match("checkpoint-*.safetensors")):
            return read_run(path.parent)
    return None


def check_trained_as(
    weights: Path, spec: ModelSpec, overrides: dict[str, Any] | None, *, resized: bool
) -> None:
    """Refuse a run's weights if they are damaged, or for another network than its record names.

    `overrides` are the caller's own arguments, which may turn `spec` into that network. They are None if the
    caller has compared the two networks itself, by their outputs.
    """
    run = None
    with suppress(InputError):  # a record that cannot be read says nothing of these weights
        run = run_beside(weights)
    if run is None:
        return
    recorded = run.result.weights_sha256 if run.result and weights.resolve().name == WEIGHTS else None
    if recorded and recorded != file_sha256(weights):
        raise InputError(
            f"{weights}: damaged or replaced, since its SHA-256 is not the one in the run's record. "
            "Restore it, or copy it elsewhere to load it anyway."
        )
    if overrides is None:
        return
    spec = as_trained(spec, [run.folder])
    trained, size = run.spec.model, run.spec.budget.image_size
    if (
        resized
        and (trained.name, trained.architecture) == (spec.name, spec.architecture)
        and not spec.user_code
    ):
        return  # a model file may have other arguments at another size
    shaping = {key: value for key, value in overrides.items() if "drop" not in key}
    overridden = spec.with_arguments(shaping)
    if not (same_network(trained, spec, size) or (shaping and same_network(trained, overridden, size))):
        other = spec.name if spec.name != trained.name else "what that model is now"
        raise InputError(
            f"{weights}: the record beside it says that it was trained as {trained.name}, which is not "
            f"{other}. Use the model that it was trained as. A copy elsewhere loads, without its settings."
        )


def same_network(first: ModelSpec, second: ModelSpec, image_size: int) -> bool:
    """Names do not count, nor does an argument that restates a default."""
    one, other = ({**spec.identity(), "name": None} for spec in (first, second))
    if one == other:
        return True
    if one.get("mixer") != other.get("mixer"):
        return False
    # A record holds no user's code, so both take the second's.
    first = first.model_copy(update={"user_code": second.user_code})
    try:
        return _structure(first, image_size) == _structure(second, image_size)
    except InputError:
        return False


def _structure(spec: ModelSpec, image_size: int) -> list[object]:
    with torch.random.fork_rng(devices=[]):
        model = build_model(spec, num_classes=1, img_size=image_size)
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    return [shapes, *((type(module).__name__, _settings(module)) for module in model.modules())]


def _settings(module: torch.nn.Module) -> dict[str, object]:
    return {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | tuple)}
