"""Choose the Fourier filter's back end."""

from typing import Literal

from torch import nn

from dccbench.kernels.fft import FftFilter
from dccbench.kernels.matmul import MatmulFilter

Backend = Literal["auto", "fft", "matmul"]

# The matrices cost N² where the FFT costs N log N, so they win only on small grids.
MATMUL_UP_TO_TOKENS = 256
MATMUL_TOKEN_LIMIT = 4096


def make_filter(backend: Backend, grid: tuple[int, int]) -> nn.Module:
    tokens = grid[0] * grid[1]
    if backend == "fft" or (backend == "auto" and tokens > MATMUL_UP_TO_TOKENS):
        return FftFilter()
    if tokens > MATMUL_TOKEN_LIMIT:
        raise ValueError(f"backend 'matmul' takes up to {MATMUL_TOKEN_LIMIT} tokens, not {tokens}. Use 'fft'")
    return MatmulFilter(grid)
