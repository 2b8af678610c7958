"""The Triton back end, as PyTorch operators. The backward pass keeps only x and the gain."""

import functools
import importlib.util
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dccbench.kernels import tiles
from dccbench.kernels.autocast import matmul_dtype
from dccbench.kernels.constant import Constant
from dccbench.kernels.matmul import dft_matrices

# Tensor cores take bf16 and TF32 from Ampere on.
_OLDEST_GPU = (8, 0)


def takes_grid(grid: tuple[int, int]) -> bool:
    return tiles.folded_tokens(grid) <= tiles.FOLDED_TOKEN_LIMIT


def obstacle(device: torch.device, dtype: torch.dtype, grid: tuple[int, int]) -> str | None:
    """Say why the kernels cannot serve, or return None if they can."""
    if not takes_grid(grid):
        return f"a {grid[0]}×{grid[1]} grid is too large for it"
    if dtype == torch.float64:
        return "it has no fp64"
    if not _has_triton():
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


class FusedFilter(nn.Module):
    def __init__(self, grid: tuple[int, int]) -> None:
        super().__init__()
        folded = tiles.folded_tokens(grid)
        waves = dft_matrices(*grid)[0][:, :folded].unflatten(0, (2, -1)).transpose(0, 1)
        padding = (0, tiles.block_for(folded) - folded, 0, 0, 0, -len(waves) % tiles.LARGEST_BIN_BLOCK)
        # In both of the products' dtypes, so that no call launches a cast.
        self.waves = Constant(F.pad(waves, padding).float())
        self.bf16_waves = Constant(F.pad(waves, padding).bfloat16())

    def forward(self, x: Tensor, weight: Tensor, gain: Tensor | None) -> Tensor:
        """Filter x (B, H, W, C) by weight (H, W//2+1, C, 2) times gain (B, C, 2)."""
        dtype = matmul_dtype(x)
        waves = self.bf16_waves if dtype == torch.bfloat16 else self.waves
        y: Tensor = _filter(x, weight, gain, waves.beside(x, dtype))
        return y


@torch.library.custom_op("dccbench::fused_filter", mutates_args=())
def _filter(x: Tensor, weight: Tensor, gain: Tensor | None, waves: Tensor) -> Tensor:
    with torch.cuda.device_of(x):
        return _launch_filter(*_contiguous(x, weight, gain), waves, conjugate=False)


@torch.library.custom_op("dccbench::fused_filter_backward", mutates_args=())
def _gradients(
    dy: Tensor, x: Tensor, weight: Tensor, gain: Tensor | None, waves: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the weight and the gain. The last is empty if there is no gain."""
    (x, weight, gain), dy = _contiguous(x, weight, gain), dy.contiguous()
    with torch.cuda.device_of(x):
        d_weight, d_gain = _launch_parameter_gradients(x, dy, weight, gain, waves)
        return _launch_filter(dy, weight, gain, waves, conjugate=True), d_weight, d_gain


@_filter.register_fake
def _filter_output(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@_gradients.register_fake
def _gradient_outputs(
    dy: Tensor, x: Tensor, weight: Tensor, gain: Tensor | None, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    d_gain = weight.new_empty(0) if gain is None else gain.new_empty(gain.shape)
    return dy.new_empty(dy.shape), weight.new_empty(weight.shape), d_gain


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, gain, waves = ctx.saved_tensors
    dx, d_weight, d_gain = _gradients(dy, x, weight, gain, waves)
    return dx, d_weight, None if gain is None else d_gain, None


_filter.register_autograd(_backward, setup_context=_save)


def _launch_filter(x: Tensor, weight: Tensor, gain: Tensor | None, waves: Tensor, conjugate: bool) -> Tensor:
    from dccbench.kernels.triton_kernels import filter_kernel

    batch, height, width, channels = x.shape
    tile = tiles.filter_tile((height, width), waves.dtype, _gpu_major(x))
    y = x.new_empty(x.shape)
    if batch:
        programs = (batch * _blocks(channels, tiles.CHANNEL_BLOCK),)
        filter_kernel[programs](x, weight, gain, waves, y, CONJUGATE=conjugate, **_settings(x, waves, tile))
    return y


def _launch_parameter_gradients(
    x: Tensor, dy: Tensor, weight: Tensor, gain: Tensor | None, waves: Tensor
) -> tuple[Tensor, Tensor]:
    from dccbench.kernels.triton_kernels import parameter_gradient_kernel

    batch, height, width, channels = x.shape
    tile = tiles.gradient_tile((height, width), waves.dtype, _gpu_major(x))
    groups, bin_blocks = _blocks(batch, tiles.GROUP), _blocks(height * weight.shape[1], tile.bins)
    weight_parts = x.new_empty(groups, *weight.shape, dtype=torch.float32)
    gain_parts = x.new_empty(bin_blocks, batch, channels, 2, dtype=torch.float32)
    if batch:
        parameter_gradient_kernel[groups * bin_blocks, _blocks(channels, tiles.CHANNEL_BLOCK)](
            x,
            dy,
            weight,
            gain,
            waves,
            weight_parts,
            gain_parts,
            batch,
            tiles.GROUP,
            **_settings(x, waves, tile),
        )
    # The usual grids have one block of bins, and no sum to launch.
    d_gain = gain_parts.sum(0) if bin_blocks > 1 else gain_parts.squeeze(0)
    d_gain = weight.new_empty(0) if gain is None else d_gain.to(gain.dtype)
    return weight_parts.sum(0).to(weight.dtype), d_gain


def _settings(x: Tensor, waves: Tensor, tile: tiles.Tile) -> dict[str, int]:
    _, height, width, channels = x.shape
    return {
        "HEIGHT": height,
        "WIDTH": width,
        "CHANNELS": channels,
        "PADDED_TOKENS": waves.shape[-1],
        "TOKEN_BLOCK": tile.tokens,
        "BIN_BLOCK": tile.bins,
        "CHANNEL_BLOCK": tiles.CHANNEL_BLOCK,
        "num_warps": tile.warps,
        # Each further stage would hold another copy of the operands in shared memory.
        "num_stages": 1,
    }


def _contiguous(x: Tensor, weight: Tensor, gain: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    return x.contiguous(), weight.contiguous(), None if gain is None else gain.contiguous()


def _gpu_major(x: Tensor) -> int:
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else _OLDEST_GPU[0]


def _blocks(size: int, block: int) -> int:
    return -(-size // block)
