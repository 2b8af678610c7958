"""Checkpoints: one safetensors file each. A part's tensors go in its body, and the rest in its header.

No random state is stored, because every draw is a function of the seed and the step.
"""

import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import safetensors
import safetensors.torch
import torch
from pydantic import model_validator
from torch import Tensor, nn

from dccbench.errors import one_line
from dccbench.records.atomic import PARTIAL_SUFFIX, write_atomically
from dccbench.records.folder import WEIGHTS, file_sha256
from dccbench.records.formats import Stored
from dccbench.spec.budget import Precision

KEPT = 2
# Exactly the names that are written here, so that a copy which the user has made is left alone.
_CHECKPOINTS = "checkpoint-" + "[0-9]" * 9

States = dict[str, dict[str, Any]]

log = logging.getLogger(__name__)


class Part(Protocol):
    """Its state is a flat dict of tensors and JSON values."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Header(Stored):
    format_version: int = 2

    precision: Precision
    parts: States

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, old: dict[str, Any]) -> dict[str, Any]:
        if old.get("format_version") != 1:
            return old
        history = {"sums": [old["epoch_loss_sum"], 0, 0, 0, 0], "points": [], "skipped_steps": 0}
        parts = {
            "scaler": old["scaler"] or {},
            "stepper": {"micro_batch_that_fits": None},
            "fingerprint": {"draws": old["batch_fingerprint"], "pixels": old["pixel_checksum"]},
            "history": history | {key: old[key] for key in ("step", "epochs")},
            "monitor": {key: old[key] for key in ("timed_steps", "timed_seconds", "wall_time_s")},
            "launches": {"all": old["launches"]},
        }
        return old | {"parts": parts}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: Header

    def restore(self, parts: Mapping[str, Part]) -> None:
        states = {name: dict(self.header.parts.get(name, {})) for name in parts}
        # Read rather than mapped: a mapped file that is later deleted lingers on NFS.
        for path, tensor in safetensors.torch.load(self.path.read_bytes()).items():
            name, _, key = path.partition(".")
            states[name][key] = tensor
        for name, part in parts.items():
            part.load_state_dict(states[name])


def newest_whole_checkpoint(folder: Path) -> Checkpoint | None:
    """Call this while holding the run's lock: it clears what a killed or damaged save left."""
    for path in folder.glob(f".*.safetensors.*{PARTIAL_SUFFIX}"):
        path.unlink()
    for path in reversed(checkpoint_files(folder)):
        try:
            return Checkpoint(path, Header.parse(_checked_header(path), path))
        except safetensors.SafetensorError as error:
            log.warning("%s is damaged (%s). Falling back to the last whole checkpoint, if any.", path, error)
            path.replace(path.with_suffix(".damaged"))
    return None


def save_checkpoint(folder: Path, step: int, precision: Precision, states: States) -> bool:
    """Return whether it was saved. A full disk is no reason to stop training."""
    tensors: dict[str, Tensor] = {}
    plain: States = {name: {} for name in states}
    for name, state in states.items():
        for key, value in state.items():
            if isinstance(value, Tensor):
                tensors[f"{name}.{key}"] = value
            else:
                plain[name][key] = value
    tensors, header = _on_host(tensors), Header(precision=precision, parts=plain).model_dump_json()
    try:
        content = safetensors.torch.save(tensors, {"state": header, "crc32": _crc32(header, tensors)})
        write_atomically(folder / f"checkpoint-{step:09d}.safetensors", content)
    except OSError as error:
        earlier = checkpoint_files(folder)
        fallback = f"The last whole one is {earlier[-1].name}." if earlier else "There is no earlier one."
        log.warning("Could not save a checkpoint at step %d (%s). %s", step, one_line(error), fallback)
        return False
    for old in checkpoint_files(folder)[:-KEPT]:
        old.unlink()
    return True


def save_weights(folder: Path, model: nn.Module) -> str:
    """Return the file's SHA-256."""
    write_atomically(folder / WEIGHTS, safetensors.torch.save(_on_host(model.state_dict()), {"format": "pt"}))
    return file_sha256(folder / WEIGHTS)


def remove_checkpoints(folder: Path) -> None:
    for suffix in ("safetensors", "damaged"):
        for path in folder.glob(f"{_CHECKPOINTS}.{suffix}"):
            path.unlink()


def _checked_header(path: Path) -> str:
    with safetensors.safe_open(path, "pt") as file:
        metadata: dict[str, str] = file.metadata() or {}
    header = metadata.get("state", "")
    if metadata.keys() == {"state"} and json.loads(header)["format_version"] == 1:
        return header  # that version has no checksum
    if metadata.get("crc32") != _crc32(header, safetensors.torch.load(path.read_bytes())):
        raise safetensors.SafetensorError("its checksum is wrong")
    return header


def _crc32(header: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def checkpoint_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_CHECKPOINTS}.safetensors"))
