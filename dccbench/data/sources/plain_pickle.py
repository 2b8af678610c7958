"""Read CIFAR's pickles without running anything that they name.

Even NumPy's own constructors are unsafe, since an object array turns bytes into pointers. So each name
gets a stand-in that only keeps its arguments.
"""

import io
import pickle
from typing import Any


class _DataType:
    def __init__(self, code: object, *flags: object) -> None:
        self.is_uint8 = code in ("u1", b"u1")

    def __setstate__(self, state: object) -> None:
        pass


class ByteArray:
    """A pickled NumPy array of uint8."""

    def __init__(self, *placeholders: object) -> None:
        self.content = b""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, data_type, column_major, content = state
        if not data_type.is_uint8 or column_major:
            raise pickle.UnpicklingError("it holds an array that is not rows of uint8")
        self.content = _latin1(content) if isinstance(content, str) else memoryview(content).tobytes()


def _from_buffer(content: bytes, data_type: _DataType, shape: object, order: str) -> ByteArray:
    array = ByteArray()
    array.__setstate__((data_type, order != "C", content))
    return array


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_STAND_INS = {
    "numpy.dtype": _DataType,
    "numpy.ndarray": ByteArray,
    "numpy.core.multiarray._reconstruct": ByteArray,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _latin1,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in: Any = _STAND_INS.get(f"{module.replace('._core', '.core')}.{name}")
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        # A fresh function, because a pickle can set attributes on whatever it is handed.
        return lambda *arguments: stand_in(*arguments)


def load_plain(content: bytes) -> dict[str, Any]:
    """Python 2 wrote the originals, and its strings hold raw bytes, which latin1 preserves."""
    values = _Unpickler(io.BytesIO(content), encoding="latin1").load()
    return {as_text(key): value for key, value in values.items()}


def as_text(value: object) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)
