"""Read what `torch.save` wrote, without importing or calling anything that the file names.

`torch.load` either runs a file's code or refuses any class that it does not know, and training scripts
save configuration objects of their own beside the weights. Here every object becomes an inert record.
"""

import functools
import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, ClassVar

import torch
from torch import Tensor

_ZIP_START = b"PK\x03\x04"
_AROUND_A_TENSOR = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_device_tensor_from_cpu")
_STORAGE_TYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.QInt8Storage": torch.int8,
    "torch.QUInt8Storage": torch.uint8,
    "torch.QInt32Storage": torch.int32,
    "torch.storage.UntypedStorage": torch.uint8,
}


class Pickled:
    """What the file would have made: `origin(*arguments)`, given `state` and filled with `entries`."""

    origin: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Pickled":
        made = super().__new__(cls)
        made.arguments, made.entries, made.state = arguments, {}, None
        return made

    def __call__(self, *arguments: Any) -> "Pickled":
        return Pickled()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.entries.update(enumerate(values, len(self.entries)))


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storage_types: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if name == "getattr":  # how a class inside another is named, and what follows needs a class
            return lambda *arguments: Pickled
        return type("Pickled", (Pickled,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # a whole network's class, in the format from before PyTorch 1.6
            return identity[1]
        _, storage_type, key, _, _, *view = identity
        self.storage_types[key] = _STORAGE_TYPES[storage_type.origin]
        return key, view[0][1] if any(view) else 0


class TorchFile:
    """`content` is the saved object, in which `tensor` recognises the tensors."""

    def __init__(self, file: BinaryIO) -> None:
        is_zip = file.read(len(_ZIP_START)) == _ZIP_START
        file.seek(0)
        self.content, self._storage = _open_zip(file) if is_zip else _open_stream(file)

    def tensor(self, node: object) -> Tensor | None:
        match node:
            case Pickled(origin="torch._tensor._rebuild_from_type_v2", arguments=(rebuild, _, arguments, _)):
                return self.tensor(rebuild(*arguments))
            case Pickled(origin=origin) if origin.startswith(_AROUND_A_TENSOR):
                return self.tensor(node.arguments[0])
            case Pickled(origin=origin) if origin.startswith("torch._utils._rebuild_tensor"):
                (key, start), offset, shape, strides, *rest = node.arguments
                storage = self._storage(key)
                if origin.endswith("_v3"):  # the newer types, such as float8, are stored as bytes
                    storage = storage.view(vars(torch)[rest[2].origin.removeprefix("torch.")])
                tensor = storage.as_strided(shape, strides, start + offset)
                pending = rest[-1] if rest and isinstance(rest[-1], dict) else {}
                tensor = tensor.conj_physical() if pending.get("conj") else tensor
                return -tensor if pending.get("neg") else tensor
        return None


def _open_zip(file: BinaryIO) -> tuple[object, Callable[[str], Tensor]]:
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def read(name: str) -> bytes:
        # torch.save can be told to leave the checksums out.
        members[name].CRC = members[name].CRC or None  # type: ignore[assignment]
        return archive.read(members[name])

    if "byteorder" in members and read("byteorder").decode() != sys.byteorder:
        raise ValueError("saved with another byte order")
    unpickler = _TensorUnpickler(io.BytesIO(read("data.pkl")))
    return unpickler.load(), functools.cache(
        lambda key: _as_tensor(read(f"data/{key}"), unpickler.storage_types[key])
    )


def _open_stream(file: BinaryIO) -> tuple[object, Callable[[str], Tensor]]:
    """Before PyTorch 1.6: three pickles of header, the object, its storages' keys, then their bytes."""
    magic_number, _, _ = (_TensorUnpickler(file).load() for _ in range(3))
    if magic_number != torch.serialization.MAGIC_NUMBER:
        raise ValueError("not written by torch.save")
    unpickler = _TensorUnpickler(file)
    content, storages = unpickler.load(), {}
    for key in _TensorUnpickler(file).load():
        dtype = unpickler.storage_types[key]
        length = int.from_bytes(file.read(8), "little") * dtype.itemsize
        storages[key] = _as_tensor(file.read(length), dtype)
    return content, storages.__getitem__


def _as_tensor(content: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
