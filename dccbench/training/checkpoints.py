"""Checkpoints: one safetensors file each, with the loop's state as JSON in its header.

No random state is stored, because every draw is a function of the seed and the step.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn

from dccbench.errors import one_line
from dccbench.records.atomic import PARTIAL_SUFFIX, write_atomically
from dccbench.records.folder import WEIGHTS
from dccbench.records.formats import Epoch, Launch, Stored
from dccbench.spec.budget import Precision
from dccbench.training.step import Stepper

KEPT = 2

log = logging.getLogger(__name__)


class LoopState(Stored):
    precision: Precision
    batch_fingerprint: str
    step: int = 0
    pixel_checksum: int = 0
    epoch_loss_sum: float = 0.0
    epochs: tuple[Epoch, ...] = ()
    scaler: dict[str, int | float] | None = None
    launches: tuple[Launch, ...] = ()
    timed_steps: int = 0
    timed_seconds: float = 0.0
    wall_time_s: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: LoopState

    def restore(self, stepper: Stepper) -> None:
        # Read rather than mapped: a mapped file that is later deleted lingers on NFS.
        tensors = safetensors.torch.load(self.path.read_bytes())
        weights = {}
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            owner, _, name = key.partition(".")
            if owner == "model":
                weights[name] = tensor
            else:
                index, _, moment = name.partition(".")
                moments[int(index)][moment] = tensor.clone()
        stepper.model.load_state_dict(weights)
        stepper.optimiser.load_state_dict(stepper.optimiser.state_dict() | {"state": dict(moments)})
        if self.state.scaler:
            stepper.scaler.load_state_dict(self.state.scaler)


def newest_whole_checkpoint(folder: Path) -> Checkpoint | None:
    """Call this while holding the run's lock: it clears what a killed or damaged save left."""
    _remove_partial_files(folder)
    for path in reversed(_checkpoint_files(folder)):
        try:
            with safetensors.safe_open(path, "pt") as file:
                return Checkpoint(path, LoopState.parse(file.metadata()["state"], path))
        except safetensors.SafetensorError as error:
            log.warning("%s is damaged (%s). Falling back to the last whole checkpoint, if any.", path, error)
            path.replace(path.with_suffix(".damaged"))
    return None


def save_checkpoint(folder: Path, stepper: Stepper, state: LoopState) -> bool:
    """Return whether it was saved. A full disk is no reason to stop training."""
    tensors = {f"model.{name}": tensor for name, tensor in stepper.model.state_dict().items()}
    for index, moments in stepper.optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser.{index}.{name}": tensor for name, tensor in moments.items()}
    try:
        content = _serialise(tensors, {"state": state.model_dump_json()})
        write_atomically(folder / f"checkpoint-{state.step:09d}.safetensors", content)
    except OSError as error:
        earlier = _checkpoint_files(folder)
        fallback = f"The last whole one is {earlier[-1].name}." if earlier else "There is no earlier one."
        log.warning("Could not save a checkpoint at step %d (%s). %s", state.step, one_line(error), fallback)
        return False
    for old in _checkpoint_files(folder)[:-KEPT]:
        old.unlink()
    return True


def save_weights(folder: Path, model: nn.Module) -> None:
    write_atomically(folder / WEIGHTS, _serialise(model.state_dict(), {"format": "pt"}))


def remove_checkpoints(folder: Path) -> None:
    for path in folder.glob("checkpoint-*"):
        path.unlink()


def _serialise(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    on_host = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(on_host, metadata)


def _checkpoint_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-*.safetensors"))


def _remove_partial_files(folder: Path) -> None:
    for path in folder.glob(f".*.safetensors.*{PARTIAL_SUFFIX}"):
        path.unlink()
