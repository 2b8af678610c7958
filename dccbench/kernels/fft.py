"""The reference back end: plain `torch.fft`."""

import torch
from torch import Tensor, nn

from dccbench.kernels.autocast import no_autocast


class FftFilter(nn.Module):
    def forward(self, x: Tensor, weight: Tensor, gain: Tensor | None) -> Tensor:
        """Filter x (B, H, W, C) by weight (H, W//2+1, C, 2) times gain (B, C, 2). Eq. 1 and 6 to 8."""
        height, width = x.shape[1:3]
        # Half-precision FFTs exist only on CUDA, and there only for powers of two.
        dtype = torch.promote_types(x.dtype, torch.float32)
        with no_autocast(x):
            spectrum = torch.fft.rfft2(x.to(dtype), dim=(1, 2), norm="ortho") * as_complex(weight.to(dtype))
            if gain is not None:
                spectrum = spectrum * as_complex(gain.to(dtype))[:, None, None]
            y: Tensor = torch.fft.irfft2(
                hermitian_edges(spectrum, width), s=(height, width), dim=(1, 2), norm="ortho"
            )
        return y.to(x.dtype)


def hermitian_edges(spectrum: Tensor, width: int) -> Tensor:
    """Keep the Hermitian part of the DC and Nyquist columns of a half spectrum (B, H, K, C).

    That part is all that reaches a real output. FFT libraries may treat the rest as they like,
    so it is removed here to give one answer on every device.
    """

    def symmetric(column: Tensor) -> Tensor:
        return (column + column.flip(1).roll(1, 1).conj()) / 2

    inner_end = (width + 1) // 2
    columns = [symmetric(spectrum[:, :, :1]), spectrum[:, :, 1:inner_end]]
    if width % 2 == 0:
        columns.append(symmetric(spectrum[:, :, inner_end:]))
    return torch.cat(columns, dim=2)


def as_complex(pairs: Tensor) -> Tensor:
    # Unlike view_as_complex, this takes any strides, channels_last included.
    return torch.complex(pairs[..., 0], pairs[..., 1])
