"""The two Fourier token mixers. Both map (B, H, W, C) to the same shape."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from dccbench.kernels.autocast import Matmul, matmul_in, no_autocast
from dccbench.kernels.choice import CUSTOM_BACKENDS, Backend, FourierFilter
from dccbench.kernels.constant import Constant
from dccbench.kernels.fused import FusedFilter
from dccbench.kernels.fused_gate import fused_gate
from dccbench.kernels.top_row import split_top_row
from dccbench.models.classifier import INIT_STD

Gate = Literal["alpha", "one_plus_alpha"]
Squeeze = Literal["spectrum", "spatial"]
Excitation = Literal["linear", "mlp"]


class FourierMixer(nn.Module):
    """A learned complex filter over the token grid, stored as real pairs."""

    def __init__(self, dim: int, grid: tuple[int, int], *, backend: Backend = "auto") -> None:
        super().__init__()
        _check_choice("backend", backend, get_args(Backend))
        height, width = grid
        self.dim = dim
        self.grid = (height, width)
        self.complex_weight = _complex_parameter(height, width // 2 + 1, dim)
        self._filter = FourierFilter(backend, self.grid)

    def forward(self, x: Tensor) -> Tensor:
        # Widths 14 and 15 both have 8 bins, so the filter's shape alone would not catch a wrong grid.
        if x.shape[1:] != (*self.grid, self.dim):
            height, width = self.grid
            raise ValueError(f"expected tokens (B, {height}, {width}, {self.dim}), not {tuple(x.shape)}")
        x, gate_input = self._share(x)
        y: Tensor = self._filter(x, self.complex_weight, self._gain(gate_input))
        return y

    def backend_for(self, x: Tensor) -> Backend:
        """Name the back end that a call on x would use, under the present autocast."""
        return self._filter.backend_for(x)

    def _share(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens for the filter, and those for the gate."""
        return x, x

    def _gain(self, x: Tensor) -> Tensor | None:
        return None

    def extra_repr(self) -> str:
        return f"dim={self.dim}, grid={self.grid}"


class GlobalFilter(FourierMixer):
    """GFNet's mixer: a circular convolution of each channel with a learned kernel as large as the grid."""


class DynamicCircularConv(FourierMixer):
    """DCCNet's mixer: the global filter, scaled by a complex gate α for each image and channel (Eq. 5 to 8).

    `gate` is α as in the paper, or 1 + α, which starts as `GlobalFilter`. `squeeze` feeds the gate with the
    mean of the half spectrum, as Eq. 5 has it, or with the mean of the tokens, as Fig. 2's caption has it.
    `excitation` is Eq. 5's two products, or an MLP with biases and a ReLU, as in squeeze-and-excitation.
    """

    def __init__(
        self,
        dim: int,
        grid: tuple[int, int],
        reduction: int = 16,
        *,
        gate: Gate = "alpha",
        squeeze: Squeeze = "spectrum",
        excitation: Excitation = "linear",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(dim, grid, backend=backend)
        _check_choice("gate", gate, get_args(Gate))
        _check_choice("squeeze", squeeze, get_args(Squeeze))
        _check_choice("excitation", excitation, get_args(Excitation))
        if not isinstance(reduction, int) or reduction < 1 or dim % reduction:
            raise ValueError(f"reduction must be a whole number that divides {dim}, not {reduction!r}")
        self.gate = gate
        self.squeeze = squeeze
        self.excitation = excitation
        self.w1 = _complex_parameter(dim, dim // reduction)
        self.w2 = _complex_parameter(dim // reduction, dim)
        if excitation == "mlp":
            # A row of real parts and a row of imaginary ones.
            self.w1_bias = nn.Parameter(torch.zeros(2, dim // reduction))
            self.w2_bias = nn.Parameter(torch.zeros(2, dim))
        self._top_row_weights = Constant(_top_row_weights(*self.grid))

    def _share(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.squeeze == "spectrum" and self.backend_for(x) in CUSTOM_BACKENDS:
            return split_top_row(x)
        return x, x

    def _gain(self, x: Tensor) -> Tensor:
        """Return the gate as (B, C, 2), in fp32 or better because α starts near 0.005."""
        is_papers = (self.squeeze, self.excitation) == ("spectrum", "linear")
        if is_papers and isinstance(self._filter.backend_module(x, self.w1, self.w2), FusedFilter):
            # Indexing a lone row would cost its gradient a fill and a copy.
            row = x.squeeze(1) if x.shape[1] == 1 else x[:, 0]
            alpha = fused_gate(row, self._top_row_weights.beside(x, torch.float64), self.w1, self.w2)
            return alpha if self.gate == "alpha" else torch.stack([alpha[..., 0] + 1, alpha[..., 1]], dim=-1)
        dtype = torch.promote_types(x.dtype, torch.float32)
        matmul = matmul_in(dtype, x)
        with no_autocast(x):
            if self.squeeze == "spectrum":
                planes = matmul(self._top_row_weights.beside(x, dtype), x[:, 0].to(dtype))
            else:
                mean = x.mean(dim=(1, 2), dtype=dtype)
                planes = torch.stack([mean, torch.zeros_like(mean)], dim=1)
            hidden = torch.stack(_complex_matmul(matmul, planes, self.w1), dim=1)
            if self.excitation == "mlp":
                hidden = (hidden + self.w1_bias).relu()
            real, imag = _complex_matmul(matmul, hidden, self.w2)
            if self.excitation == "mlp":
                real, imag = real + self.w2_bias[0], imag + self.w2_bias[1]
            return torch.stack([real + 1 if self.gate == "one_plus_alpha" else real, imag], dim=-1)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, gate={self.gate}, squeeze={self.squeeze}, excitation={self.excitation}"
        )


def _complex_matmul(matmul: Matmul, planes: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply (B, 2, I) by (I, O, 2), with all four real products in one launch. Each part is (B, O)."""
    of_real, of_imag = matmul(planes, pairs.to(planes.dtype).flatten(1)).unflatten(2, (-1, 2)).unbind(1)
    (real_real, real_imag), (imag_real, imag_imag) = of_real.unbind(-1), of_imag.unbind(-1)
    return real_real - imag_imag, real_imag + imag_real


def _top_row_weights(height: int, width: int) -> Tensor:
    """Return (2, W): the real and imaginary weights that give the half spectrum's mean from the top row.

    Summing over every vertical frequency cancels each row of tokens but the first.
    """
    columns = torch.arange(width, dtype=torch.float64, device="cpu")
    angle = 2 * math.pi * torch.outer(columns[: width // 2 + 1], columns) / width
    return torch.stack([angle.cos(), -angle.sin()]).mean(dim=1) / math.sqrt(height * width)


def _complex_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(*shape, 2) * INIT_STD)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
