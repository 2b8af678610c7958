"""Choose the Fourier filter's back end. docs/speed.md gives the measurements behind the table."""

import os
import warnings
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from dccbench.errors import InputError
from dccbench.kernels import fused
from dccbench.kernels.autocast import matmul_dtype
from dccbench.kernels.axes import AxesFilter
from dccbench.kernels.fft import FftFilter
from dccbench.kernels.matmul import MatmulFilter

Backend = Literal["auto", "triton", "matmul", "axes", "fft"]
# Each back end with the longest grid side that it takes. The first that can serve is used, else the FFT.
Ranges = dict[Backend, int]

# These are custom operators, with their own backward pass.
CUSTOM_BACKENDS = ("triton", "axes")
BACKEND_VARIABLE = "DCCBENCH_BACKEND"

# Keyed by device ("cpu", or a GPU as "sm_90") and the matrices' dtype. An entry is added only from a run on
# real hardware. Triton needs none: training takes it from the machine's verdict.
MEASURED: dict[tuple[str, torch.dtype], Ranges] = {
    ("cpu", torch.float32): {"axes": 112},
}
# For everything else: PyTorch's own operators, under its own autograd.
UNMEASURED: Ranges = {"matmul": 16}

MATMUL_TOKEN_LIMIT = 4096
_FILTERS = {"triton": fused.FusedFilter, "matmul": MatmulFilter, "axes": AxesFilter}


class FourierFilter(nn.Module):
    """Holds the tables of each back end that could serve the grid, and picks one at each call."""

    def __init__(self, backend: Backend, grid: tuple[int, int]) -> None:
        super().__init__()
        self.requested: Backend = backend_from_environment() if backend == "auto" else backend
        self.grid = grid
        if self.requested == "matmul" and (tokens := grid[0] * grid[1]) > MATMUL_TOKEN_LIMIT:
            raise ValueError(
                f"backend 'matmul' takes up to {MATMUL_TOKEN_LIMIT} tokens, not {tokens}. Use 'fft'"
            )
        self.backends = nn.ModuleDict({"fft": FftFilter()})
        self.use(self.requested)

    def use(self, backend: Backend) -> None:
        """A back end that the layer does not hold yet gets its tables on the CPU."""
        self.requested = backend
        names = {backend}
        if backend in ("auto", "triton"):
            names.update(
                name for ranges in (UNMEASURED, *MEASURED.values()) for name in _within(ranges, self.grid)
            )
        if not fused.takes_grid(self.grid):
            names.discard("triton")
        for name, make in _FILTERS.items():
            if name in names and name not in self.backends:
                self.backends[name] = make(self.grid)

    def backend_for(self, x: Tensor, *operands: Tensor | None) -> Backend:
        call = (self.requested, x.device, matmul_dtype(x), self.grid)
        name: Backend = choose(*call, False)
        # Tracers, exported programs, torch.func and forward-mode AD cannot see into a custom operator.
        if name in CUSTOM_BACKENDS and (_is_traced_or_transformed() or _has_tangent(x, *operands)):
            name = choose(*call, True)
        return name

    def backend_module(self, x: Tensor, *operands: Tensor | None) -> nn.Module:
        return self.backends[self.backend_for(x, *operands)]

    def forward(self, x: Tensor, weight: Tensor, gain: Tensor | None) -> Tensor:
        """Filter x (B, H, W, C) by weight (H, W//2+1, C, 2) times gain (B, C, 2)."""
        y: Tensor = self.backend_module(x, weight, gain)(x, weight, gain)
        return y

    def extra_repr(self) -> str:
        return f"backend={self.requested}"


# The answer depends on the arguments alone, so torch.compile may ask once and need not trace the question.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def choose(
    requested: Backend, device: torch.device, dtype: torch.dtype, grid: tuple[int, int], own_operators: bool
) -> Backend:
    if own_operators and requested in CUSTOM_BACKENDS:
        return "fft"
    if requested not in ("auto", "triton"):
        return requested
    if requested == "triton":
        if not (reason := fused.obstacle(device, dtype, grid)):
            return requested
        warnings.warn(f"Using plain PyTorch in place of backend 'triton': {reason}.", stacklevel=1)
    ranges = UNMEASURED if own_operators else MEASURED.get((device_key(device), dtype), UNMEASURED)
    serving = (
        name for name in _within(ranges, grid) if name != "triton" or not fused.obstacle(device, dtype, grid)
    )
    return next(serving, "fft")


def device_key(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return device.type
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def _within(ranges: Ranges, grid: tuple[int, int]) -> list[Backend]:
    return [name for name, longest_side in ranges.items() if max(grid) <= longest_side]


# torch.compile must call this, and not trace it: torch 2.11 would read `is_exporting` as always true.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_traced_or_transformed() -> bool:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined, no-untyped-call]
        return True
    try:
        _RefusedByTorchFunc.apply()
    except RuntimeError:
        return True
    return False


class _RefusedByTorchFunc(torch.autograd.Function):
    """torch.func has no public flag, but is documented to refuse a function with no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _has_tangent(*tensors: Tensor | None) -> bool:
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def backend_from_environment() -> Backend:
    value = os.environ.get(BACKEND_VARIABLE) or "auto"
    choices: tuple[Backend, ...] = get_args(Backend)
    if value not in choices:
        raise InputError(f"{BACKEND_VARIABLE} must be one of {', '.join(choices)}, not {value!r}")
    return choices[choices.index(value)]
