"""The back end for small grids: the transform and its inverse as two real matrices."""

import math

import torch
from torch import Tensor, nn

from dccbench.kernels.autocast import matmul_dtype, matmul_in, no_autocast
from dccbench.kernels.constant import Constant


def dft_matrices(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the orthonormal rfft2 (2·H·K, H·W) and its inverse (H·W, 2·H·K), real rows first."""
    bins = width // 2 + 1
    u, v, m, n = torch.meshgrid(
        *(torch.arange(size, dtype=torch.float64, device="cpu") for size in (height, bins, height, width)),
        indexing="ij",
    )
    angle = 2 * math.pi * (u * m % height / height + v * n % width / width)
    forward = torch.stack([angle.cos(), -angle.sin()]) / math.sqrt(height * width)
    # Each inner column also stands for its mirror image, which the half spectrum leaves out.
    inverse = torch.where((v == 0) | (2 * v == width), forward, 2 * forward)
    return forward.reshape(-1, height * width), inverse.reshape(-1, height * width).T


class MatmulFilter(nn.Module):
    def __init__(self, grid: tuple[int, int]) -> None:
        super().__init__()
        forward, inverse = dft_matrices(*grid)
        self.transform = Constant(forward)
        self.inverse = Constant(inverse)

    def forward(self, x: Tensor, weight: Tensor, gain: Tensor | None) -> Tensor:
        """Filter x (B, H, W, C) by weight (H, W//2+1, C, 2) times gain (B, C, 2)."""
        batch, dtype = x.shape[0], matmul_dtype(x)
        filter_dtype = torch.promote_types(dtype, torch.float32)
        matmul = matmul_in(dtype, x)
        with no_autocast(x):
            transform = self.transform.beside(x, dtype).expand(batch, -1, -1)
            real, imag = matmul(transform, x.flatten(1, 2).to(dtype)).chunk(2, dim=1)
            real, imag = _multiply(real, imag, weight.flatten(0, 1).to(filter_dtype))
            if gain is not None:
                real, imag = _multiply(real, imag, gain[:, None].to(filter_dtype))
            inverse = self.inverse.beside(x, dtype).expand(batch, -1, -1)
            y = matmul(inverse, torch.cat([real, imag], dim=1).to(dtype))
        return y.view(x.shape).to(x.dtype)


def _multiply(real: Tensor, imag: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    # Contiguous halves let the products vectorise.
    by_real, by_imag = pairs.movedim(-1, 0).contiguous()
    return torch.addcmul(real * by_real, imag, -by_imag), torch.addcmul(real * by_imag, imag, by_real)
