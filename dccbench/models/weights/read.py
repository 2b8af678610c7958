"""Read every tensor out of a checkpoint file, without running any code that it holds."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
from torch import Tensor

from dccbench.errors import InputError
from dccbench.models.weights.torch_file import Pickled, TorchFile

Weights = dict[str, Tensor]
# The keys that lead to a dictionary inside a file.
Place = tuple[str, ...]

MAX_TENSORS = 200_000
# A safetensors file starts with the length of its JSON header.
SAFETENSORS_HEADER_START = 8


def read_tensors(path: Path) -> dict[Place, Weights]:
    """Return the tensors of each dictionary in the file that has any."""
    try:
        with path.open("rb") as file:
            found = _parse(file, path)
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}.") from error
    by_place: dict[Place, Weights] = defaultdict(dict)
    for keys, tensor in found.items():
        if keys:
            by_place[keys[:-1]][keys[-1]] = tensor
    if not by_place:
        raise InputError(f"{path} holds no weights. Give a file with a state dict in it.")
    return by_place


def _parse(file: BinaryIO, path: Path) -> dict[Place, Tensor]:
    is_safetensors = file.read(SAFETENSORS_HEADER_START + 1)[SAFETENSORS_HEADER_START:] == b"{"
    file.seek(0)
    try:
        if is_safetensors:
            return {(key,): tensor for key, tensor in sorted(safetensors.torch.load(file.read()).items())}
        return _tensors_in(TorchFile(file), path)
    except InputError:
        raise
    except Exception as error:  # Damage shows as almost any type, from KeyError to OSError.
        raise InputError(
            f"{path} is truncated or damaged, or is not a PyTorch or safetensors checkpoint. "
            "Fetch or save it again."
        ) from error


def _tensors_in(file: TorchFile, path: Path) -> dict[Place, Tensor]:
    # Objects are shared, and a configuration's parts may point back at their parent.
    seen: dict[int, dict[Place, Tensor]] = {}

    def search(node: object) -> dict[Place, Tensor]:
        if (tensor := file.tensor(node)) is not None:
            return {(): tensor}
        if id(node) not in seen:
            found: dict[Place, Tensor] = {}
            seen[id(node)] = {}
            for key, child in _children(node):
                found |= {(str(key), *keys): tensor for keys, tensor in search(child).items()}
                if len(found) > MAX_TENSORS:
                    raise InputError(f"{path} holds over {MAX_TENSORS:,} tensors. Save its weights alone.")
            seen[id(node)] = _as_state_dict(found) if _is_module(node) else found
        return seen[id(node)]

    return search(file.content)


def _children(node: object) -> Iterable[tuple[Any, Any]]:
    match node:
        case dict():
            return [(key, child) for key, child in node.items() if isinstance(key, str | int)]
        case list() | tuple():
            return enumerate(node)
        case Pickled():
            return _children((node.state if isinstance(node.state, dict) else {}) | node.entries)
    return ()


def _is_module(node: object) -> bool:
    return isinstance(node, Pickled) and isinstance(node.state, dict) and "_modules" in node.state


def _as_state_dict(found: dict[Place, Tensor]) -> dict[Place, Tensor]:
    """Name the tensors of a network that was saved whole as its state dict would."""
    kinds = ("_parameters", "_buffers", "_modules")
    return {(".".join(keys[1:]),): tensor for keys, tensor in found.items() if keys[0] in kinds}
