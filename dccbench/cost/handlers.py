"""MAC formulas for the operations that fvcore misses or miscounts. docs/costs.md states each one."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

with warnings.catch_warnings():
    # fvcore scripts a loss function when it is imported, and torch warns that scripting is deprecated.
    warnings.simplefilter("ignore")
    from fvcore.nn import FlopCountAnalysis
    from fvcore.nn.jit_handles import get_shape

# Takes a traced node's inputs and outputs.
Handler = Callable[[list[Any], list[Any]], Counter[str]]

# The two kinds of work that the papers' convention leaves out.
FFT, FILTER = "fft", "filter"
COMPLEX_PRODUCT_MACS = 4


def _is_complex(value: Any) -> bool:
    return value.isCompleteTensor() and bool(value.type().dtype().is_complex)


def _product(left: int, right: int) -> Handler:
    """Counted from the output, so that a broadcast batch counts in full."""

    def count(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
        macs = math.prod(get_shape(outputs[0])) * get_shape(inputs[left])[-1]
        return Counter(matmul=macs * (COMPLEX_PRODUCT_MACS if _is_complex(inputs[right]) else 1))

    return count


def _einsum(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    operands = list(inputs[1].node().inputs())
    terms = inputs[0].toIValue().replace(" ", "").partition("->")[0].split(",")
    if len(terms) > 2:
        raise ValueError("an einsum of three or more tensors has no single cost; split it into pairs")
    sizes: dict[str, int] = {}
    batch_shapes = []
    for term, operand in zip(terms, operands, strict=True):
        shape = get_shape(operand)
        before, _, after = term.partition("...")
        batch = slice(len(before), len(shape) - len(after))
        batch_shapes.append(tuple(shape[batch]))
        for letter, size in zip(before + after, shape[: batch.start] + shape[batch.stop :], strict=True):
            sizes[letter] = max(sizes.get(letter, 1), size)
    macs = math.prod(sizes.values()) * math.prod(np.broadcast_shapes(*batch_shapes)) if len(terms) == 2 else 0
    if not _is_complex(outputs[0]):
        return Counter(matmul=macs)
    sums_nothing = macs == math.prod(get_shape(outputs[0]))
    return Counter({FILTER if sums_nothing else "matmul": macs * COMPLEX_PRODUCT_MACS})


def _attention(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    *_, keys, key_width = get_shape(inputs[1])
    *queries, value_width = get_shape(outputs[0])
    return Counter(matmul=math.prod(queries) * keys * (key_width + value_width))


def _elementwise_product(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    if not all(value.isCompleteTensor() for value in (*inputs, *outputs)):
        return Counter()
    products = math.prod(get_shape(outputs[0]))
    if _is_complex(inputs[0]) and _is_complex(inputs[1]):
        return Counter({FILTER: COMPLEX_PRODUCT_MACS * products})
    # Broadcast beyond both factors, it is a matrix product that is waiting for its sum.
    is_outer = products > max(math.prod(get_shape(value)) for value in inputs)
    return Counter(matmul=products * (2 if _is_complex(outputs[0]) else 1) if is_outer else 0)


def _padded_convolution(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    return Counter(conv=math.prod(get_shape(outputs[0])) * math.prod(get_shape(inputs[1])[1:]))


def _recurrent(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    """Each weight matrix is applied once to each position of each sequence."""
    shapes = [get_shape(weight) for weight in inputs[2].node().inputs()]
    weights = sum(math.prod(shape) for shape in shapes if len(shape) == 2)
    return Counter(matmul=math.prod(get_shape(inputs[0])[:-1]) * weights)


def _fft(name: str) -> Handler:
    """n·log2(n) between n real points and their half spectrum, and twice that for a complex transform."""
    is_real = bool(re.match(r"i?[rh]fft", name))
    real_side_is_input = name.startswith(("rfft", "ihfft"))

    def count(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
        shape, sizes = list(get_shape(outputs[0])), _constants(inputs[1])
        axes = _constants(inputs[2]) or list(range(-len(sizes or shape), 0))
        if real_side_is_input:
            bins = shape[axes[-1]]
            length = sizes[-1] if sizes and sizes[-1] > 0 else get_shape(inputs[0])[axes[-1]]
            # A padded length that was computed from a shape shows only in the number of bins.
            shape[axes[-1]] = length if length // 2 + 1 == bins else 2 * (bins - 1)
        points = math.prod(shape[axis] for axis in axes)
        return Counter({FFT: round(math.prod(shape) * math.log2(points) * (1 if is_real else 2))})

    return count


def _constants(value: Any) -> list[int]:
    """Return a traced size or axis argument as a list. A size computed from a shape reads as −1."""
    items = list(value.node().inputs()) if value.node().kind() == "prim::ListConstruct" else [value]
    if value.node().kind() == "prim::Constant" and not isinstance(value.toIValue(), int):
        return list(value.toIValue() or [])
    return [item.toIValue() if item.node().kind() == "prim::Constant" else -1 for item in items]


_FFT_NAMES = [
    kind + axes for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft") for axes in ("", "2", "n")
]

HANDLERS: dict[str, Handler] = {
    **{f"aten::{name}": _product(0, 1) for name in ("matmul", "mm", "bmm", "mv", "linear")},
    **{f"aten::{name}": _product(1, 2) for name in ("addmm", "baddbmm")},
    **{f"aten::fft_{name}": _fft(name) for name in _FFT_NAMES},
    **{f"aten::{name}": _recurrent for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")},
    "aten::_convolution_mode": _padded_convolution,
    "aten::einsum": _einsum,
    "aten::mul": _elementwise_product,
    "aten::mul_": _elementwise_product,
    "aten::scaled_dot_product_attention": _attention,
}


@torch.no_grad()
def analyse(model: nn.Module, *inputs: Tensor) -> tuple[dict[str, Counter[str]], list[str]]:
    """Return each module's MACs by kind, its children's included, and the operations left uncounted."""
    analysis = FlopCountAnalysis(model, inputs).set_op_handle(**HANDLERS)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).tracer_warnings("none")
    # nn.MultiheadAttention's fast path is one opaque operation.
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return analysis.by_module_and_operator(), list(analysis.unsupported_ops())
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
