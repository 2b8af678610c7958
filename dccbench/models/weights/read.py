"""Read the weights out of a checkpoint file, without running any code that it holds."""

import argparse
import re
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from dccbench.errors import InputError

Weights = dict[str, Tensor]

# In order of preference. Code descended from DeiT's saves "model" and "model_ema" and evaluates the
# first; code descended from timm's saves "state_dict" and "state_dict_ema" and evaluates the second.
WRAPPERS = ("model", "state_dict_ema", "state_dict", "model_ema")
# Left by DistributedDataParallel and torch.compile.
WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
# A safetensors file starts with the length of its JSON header.
SAFETENSORS_HEADER_START = 8


def read_weights(path: Path) -> Weights:
    try:
        with path.open("rb") as file:
            content = _parse(file, path)
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}.") from error
    weights = _unwrap(content)
    if not weights:
        raise InputError(
            f"{path} holds no weights: it needs a state dict, alone or under one of {', '.join(WRAPPERS)}."
        )
    return {WRAPPER_PREFIXES.sub("", key): tensor for key, tensor in weights.items()}


def _parse(file: BinaryIO, path: Path) -> object:
    is_safetensors = file.read(SAFETENSORS_HEADER_START + 1)[SAFETENSORS_HEADER_START:] == b"{"
    file.seek(0)
    try:
        return safetensors.torch.load(file.read()) if is_safetensors else _unpickle(file)
    except Exception as error:  # Damage shows as almost any type, from KeyError to OSError.
        if refused := re.search(r"unsupported global:? (?:GLOBAL )?(\S+)", str(error), re.IGNORECASE):
            raise InputError(
                f"{path} holds a pickled {refused[1]}, and loading that could run code. "
                "Save its state dict alone, from the code that wrote it."
            ) from error
        raise InputError(
            f"{path} is truncated, or is not a PyTorch or safetensors checkpoint. Fetch or save it again."
        ) from error


def _unpickle(file: BinaryIO) -> object:
    # Leaving the context forgets its entries, so leave out those that the caller has allowed for itself.
    already_allowed = torch.serialization.get_safe_globals()
    allowed = [entry for entry in _plain_data() if entry not in already_allowed]
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(file, map_location="cpu", weights_only=True)


def _plain_data() -> list[Any]:
    """What training scripts save beside the weights: their arguments, and scores as NumPy numbers."""
    rebuild_scalar = np.float64(0).__reduce__()[0]
    number_codes = np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"
    return [
        argparse.Namespace,
        # These two moved in Python 3.13 and NumPy 2, and a file names the place where its writer had them.
        *((PurePosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
        *((rebuild_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        np.dtype,
        *{type(np.dtype(code)) for code in number_codes},
    ]


def _unwrap(content: object) -> Weights:
    if not isinstance(content, Mapping):
        return {}
    for wrapper in WRAPPERS:
        if weights := _unwrap(content.get(wrapper)):
            return weights
    return {
        key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)
    }
