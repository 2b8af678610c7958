"""DFFormer's filter, which differs for each image and so cannot take the Fourier mixers' back ends."""

import torch
from torch import Tensor, nn

from dccbench.kernels.autocast import matmul_in, no_autocast
from dccbench.kernels.choice import backend_from_environment
from dccbench.kernels.constant import Constant
from dccbench.kernels.fft import as_complex, hermitian_edges
from dccbench.kernels.matmul import dft_matrices

# Up to this side, one product with the transform's matrix is faster on a CPU than many small FFTs.
MATMUL_LONGEST_SIDE = 8


class MixedFilter(nn.Module):
    """Filters each plane by its own mix of a few shared filters, in fp32 or better."""

    def __init__(self, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = (grid[0], grid[1])
        self.requested = backend_from_environment()
        self.matrices: Constant | None = None
        if max(grid) <= MATMUL_LONGEST_SIDE:
            forward, inverse = dft_matrices(*grid)
            # (2, H·W, H·K·2): the transform's transpose and its inverse, each with the spectrum as pairs.
            self.matrices = Constant(torch.stack([forward.T, inverse]).unflatten(2, (2, -1)).mT.flatten(2))

    def forward(self, planes: Tensor, weight: Tensor, shares: Tensor) -> Tensor:
        """Filter planes (B, C, H, W) by weight (H, W//2+1, F, 2), mixed by shares (B, C, F)."""
        # The matrix would take any grid with as many tokens.
        if planes.shape[2:] != self.grid:
            raise ValueError(f"expected a grid of {self.grid}, not {tuple(planes.shape[2:])}")
        dtype = torch.promote_types(planes.dtype, torch.float32)
        matmul = matmul_in(dtype, planes)
        with no_autocast(planes):
            # The shares are real, so a mix is Hermitian wherever the filters are.
            filters = hermitian_edges(as_complex(weight.to(dtype))[None], self.grid[1])[0]
            pairs = torch.view_as_real(filters).movedim(2, 0).flatten(1)
            response = _complex(matmul(shares.to(dtype), pairs))
            if self.matrices is not None and planes.is_cpu and self.requested != "fft":
                transform, inverse = self.matrices.beside(planes, dtype)
                spectrum = _complex(matmul(planes.flatten(2).to(dtype), transform)) * response
                y = matmul(torch.view_as_real(spectrum).flatten(2), inverse.T).view(planes.shape)
            else:
                spectrum = torch.fft.rfft2(planes.to(dtype), norm="ortho")
                y = torch.fft.irfft2(spectrum * response.view(spectrum.shape), s=self.grid, norm="ortho")
        return y.to(planes.dtype)


def _complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.unflatten(-1, (-1, 2)))
