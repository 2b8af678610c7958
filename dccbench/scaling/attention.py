"""Multi-head self-attention as a token mixer, the rival in the sweep."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# Left to itself, PyTorch falls back to the N×N matrix without a word. With this list it raises.
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Attention(nn.Module):
    """DeiT's layer, from (B, H, W, C) to the same shape. Unless `fused`, it stores every score."""

    def __init__(self, dim: int, heads: int, *, fused: bool) -> None:
        super().__init__()
        self.heads = heads
        self.fused = fused
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.qkv(x.flatten(1, 2)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        if self.fused:
            with sdpa_kernel(_FUSED):
                mixed = F.scaled_dot_product_attention(query, key, value)
        else:
            mixed = (query * query.shape[-1] ** -0.5 @ key.transpose(-2, -1)).softmax(dim=-1) @ value
        y: Tensor = self.proj(mixed.transpose(1, 2).reshape(x.shape))
        return y
