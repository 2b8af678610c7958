"""The usual rivals, each after its paper. All map (B, H, W, C) to the same shape."""

import math

import torch
from timm.layers import Mlp, lecun_normal_
from timm.models.metaformer import StarReLU
from torch import Tensor, nn
from torch.nn import functional as F

from dccbench.kernels.autocast import no_autocast
from dccbench.kernels.fft import hermitian_edges
from dccbench.kernels.mixed import MixedFilter
from dccbench.models.classifier import INIT_STD, Size, check_counts, init_linear


class Attention(nn.Module):
    """softmax(QKᵀ / √d) V in each head. Vaswani et al., Attention Is All You Need (2017)."""

    def __init__(self, dim: int, grid: Size, heads: int = 4) -> None:
        super().__init__()
        _check_divides(dim, heads=heads)
        self.heads = heads
        self.fused_attn = True
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.apply(init_linear)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x.flatten(1, 2)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y: Tensor = self.proj(self.attend(*qkv.unbind()).transpose(1, 2).reshape(x.shape))
        return y

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is (B, heads, N, C / heads)."""
        if self.fused_attn:
            return F.scaled_dot_product_attention(query, key, value)
        scores: Tensor = query * query.shape[-1] ** -0.5 @ key.transpose(-2, -1)
        return scores.softmax(dim=-1) @ value


class LinearAttention(Attention):
    """φ(Q) (φ(K)ᵀ V) / φ(Q) Σ φ(K), with φ = elu + 1. Katharopoulos et al., Transformers are RNNs (2020)."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Dividing by N changes no ratio, and keeps sums over many tokens within fp16's range.
        query, key = F.elu(query) + 1, (F.elu(key) + 1).transpose(-2, -1) / key.shape[-2]
        return query @ (key @ value) / (query @ key.sum(dim=-1, keepdim=True) + 1e-6)


class Pooling(nn.Module):
    """A window's mean minus its centre. Yu et al., MetaFormer Is Actually What You Need for Vision (2022)."""

    def __init__(self, dim: int, grid: Size, window: int = 3) -> None:
        super().__init__()
        _check_odd(window)
        self.pool = nn.AvgPool2d(window, stride=1, padding=window // 2, count_include_pad=False)

    def forward(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.pool(x.permute(0, 3, 1, 2))
        return pooled.permute(0, 2, 3, 1) - x


class Depthwise(nn.Module):
    """One small kernel for each channel. Liu et al., A ConvNet for the 2020s (2022)."""

    def __init__(self, dim: int, grid: Size, window: int = 7) -> None:
        super().__init__()
        _check_odd(window)
        self.conv = nn.Conv2d(dim, dim, window, padding=window // 2, groups=dim)
        nn.init.normal_(self.conv.weight, std=INIT_STD)
        nn.init.zeros_(self.conv.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(x.permute(0, 3, 1, 2))
        return y.permute(0, 2, 3, 1)


class TokenMlp(nn.Module):
    """One MLP across the tokens of each channel, C / 2 wide. Tolstikhin et al., MLP-Mixer (2021)."""

    def __init__(self, dim: int, grid: Size) -> None:
        super().__init__()
        self.mlp = Mlp(math.prod(grid), max(dim // 2, 1))
        for layer in (self.mlp.fc1, self.mlp.fc2):
            lecun_normal_(layer.weight)
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.mlp(x.flatten(1, 2).transpose(1, 2))
        return y.transpose(1, 2).reshape(x.shape)


class FNet(nn.Module):
    """The real part of the DFT over the token sequence and the channels. Lee-Thorp et al., FNet (2022).

    It is orthonormal here. The paper normalises after the residual sum, and this backbone does not.
    """

    def __init__(self, dim: int, grid: Size) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        spectrum: Tensor = torch.fft.fft2(_at_least_fp32(x).flatten(1, 2), dim=(1, 2), norm="ortho")
        return spectrum.real.reshape(x.shape).to(x.dtype)


class AFNO(nn.Module):
    """x + a block-diagonal complex MLP and soft shrinkage on each frequency of x.

    Guibas et al., Adaptive Fourier Neural Operators (2022).
    """

    def __init__(self, dim: int, grid: Size, blocks: int = 4, threshold: float = 0.01) -> None:
        super().__init__()
        _check_divides(dim, blocks=blocks)
        self.threshold = threshold
        self.first, self.second = _ComplexBlocks(blocks, dim // blocks), _ComplexBlocks(blocks, dim // blocks)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[1:3]
        with no_autocast(x):
            spectrum = torch.fft.rfft2(_at_least_fp32(x), dim=(1, 2), norm="ortho")
            pairs = F.softshrink(self.second(self.first(torch.view_as_real(spectrum)).relu()), self.threshold)
            spectrum = hermitian_edges(torch.complex(*pairs.unbind(-1)), width)
            y: Tensor = torch.fft.irfft2(spectrum, s=(height, width), dim=(1, 2), norm="ortho")
        return x + y.to(x.dtype)


class _ComplexBlocks(nn.Module):
    """A block-diagonal complex linear layer on real pairs, (..., C, 2)."""

    def __init__(self, blocks: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(blocks, size, size, 2) * INIT_STD)
        self.bias = nn.Parameter(torch.randn(blocks * size, 2) * INIT_STD)

    def forward(self, pairs: Tensor) -> Tensor:
        weight = self.weight.to(pairs.dtype)
        times_i = torch.stack([-weight[..., 1], weight[..., 0]], dim=-1)
        blocks = pairs.unflatten(-2, (self.weight.shape[0], -1))
        product = torch.einsum("...kip,kipoq->...koq", blocks, torch.stack([weight, times_i], dim=2))
        return product.flatten(-3, -2) + self.bias


class DynamicFilter(nn.Module):
    """Between two linear layers, each channel takes its own softmax mix of a few shared complex filters.

    The mix is chosen from the mean token. Tatsunami and Taki, FFT-based Dynamic Token Mixer (2024).
    """

    def __init__(self, dim: int, grid: Size, filters: int = 4, expansion: int = 2) -> None:
        super().__init__()
        check_counts(filters=filters, expansion=expansion)
        inner = expansion * dim
        self.expand = nn.Sequential(nn.Linear(dim, inner, bias=False), StarReLU())
        self.router = Mlp(dim, max(dim // 4, 1), filters * inner, act_layer=StarReLU, bias=False)
        self.complex_weight = nn.Parameter(torch.randn(grid[0], grid[1] // 2 + 1, filters, 2) * INIT_STD)
        self.project = nn.Linear(inner, dim, bias=False)
        self._filter = MixedFilter(grid)
        self.apply(init_linear)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x.mean(dim=(1, 2))).unflatten(1, (self.complex_weight.shape[2], -1))
        shares = _at_least_fp32(logits).softmax(dim=1).mT
        widen, activate = self.expand
        # The layout changes before the activation, whose backward pass is slow on a gradient in another.
        planes = activate(widen(x).permute(0, 3, 1, 2).contiguous())
        y: Tensor = self.project(self._filter(planes, self.complex_weight, shares).permute(0, 2, 3, 1))
        return y


def _at_least_fp32(x: Tensor) -> Tensor:
    """Half-precision FFTs exist only on CUDA, and there only for powers of two."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _check_divides(dim: int, **counts: int) -> None:
    check_counts(**counts)
    for name, count in counts.items():
        if dim % count:
            raise ValueError(f"{name} must divide the width, {dim}, and {count} does not")


def _check_odd(window: int) -> None:
    check_counts(window=window)
    if window % 2 == 0:
        raise ValueError(f"window must be odd, not {window}")
