"""How the Triton kernels cut up their work. This file needs no Triton.

The sizes keep each kernel within the shared memory and, bar a few words, the registers of sm_80 and sm_90.
"""

from typing import NamedTuple

import torch

# The filter kernel holds all of an image's folded tokens at once. This takes square grids up to 21×21.
FOLDED_TOKEN_LIMIT = 256
LARGEST_BIN_BLOCK = 128
CHANNEL_BLOCK = 32
# Images whose part of the weight's gradient one program adds up.
GROUP = 16
_SMALLEST_DOT = 16
_HOPPER = 9


class Tile(NamedTuple):
    tokens: int
    bins: int
    warps: int


def folded_tokens(grid: tuple[int, int]) -> int:
    """Rows 0 to H//2. Each later row is the mirror image of one of these, and is folded onto it."""
    height, width = grid
    return (height // 2 + 1) * width


def block_for(size: int) -> int:
    return max(_SMALLEST_DOT, 1 << (size - 1).bit_length())


def gradient_tile(grid: tuple[int, int], dtype: torch.dtype, gpu_major: int) -> Tile:
    tokens, bins = block_for(folded_tokens(grid)), block_for(grid[0] * (grid[1] // 2 + 1))
    # Hopper's tensor cores read shared memory. Elsewhere, and for fp32's three products, registers hold
    # the operands, so a product takes fewer tokens at a time.
    # So must smaller tiles on Hopper, which CUDA 12.8 miscompiles at full depth (docs/kernels.md).
    half_depth = 128 if gpu_major == _HOPPER and tokens == 128 <= bins else 32
    depth = 16 if dtype == torch.float32 else half_depth
    return Tile(min(tokens, depth), min(bins, LARGEST_BIN_BLOCK), 8 if max(tokens, bins) > 64 else 4)


def filter_tile(grid: tuple[int, int], dtype: torch.dtype, gpu_major: int) -> Tile:
    """The inverse transform multiplies a block of bins by all the tokens, so more tokens mean fewer bins."""
    tile = gradient_tile(grid, dtype, gpu_major)
    bins = 32 if dtype == torch.float32 else LARGEST_BIN_BLOCK
    if folded_tokens(grid) > 128:
        bins = max(_SMALLEST_DOT, bins // 4)
    return tile._replace(bins=min(tile.bins, bins))
