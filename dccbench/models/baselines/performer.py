"""The linear attention unit with which T2T-ViT and ViTAE read their finest grids."""

import math

import torch
from timm.layers import Mlp
from torch import Tensor, nn

WIDTH = 64
RANDOM_FEATURES = 32
DROPOUT = 0.1
DENOMINATOR_EPS = 1e-8


class Performer(nn.Module):
    """Maps tokens (B, N, in_width) to (B, N, 64), at a cost linear in N."""

    def __init__(self, in_width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(in_width)
        self.kqv = nn.Linear(in_width, 3 * WIDTH)
        directions = nn.init.orthogonal_(torch.empty(RANDOM_FEATURES, WIDTH))
        self.directions = nn.Parameter(directions * math.sqrt(RANDOM_FEATURES), requires_grad=False)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.proj_drop = nn.Dropout(DROPOUT)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = Mlp(WIDTH, WIDTH, drop=(0.0, DROPOUT))

    def forward(self, tokens: Tensor, side_branch: Tensor | None = None) -> Tensor:
        """`side_branch`, (B, N, 64), joins between the attention and the MLP."""
        key, query, value = self.kqv(self.norm1(tokens)).chunk(3, dim=-1)
        # The input has another width, so the values carry the residual.
        x: Tensor = value + self.proj_drop(self.proj(self._attend(query, key, value)))
        if side_branch is not None:
            x = x + side_branch
        update: Tensor = self.mlp(self.norm2(x))
        return x + update

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # A feature can reach e^16 and the epsilon is 1e-8: both are outside fp16.
        dtype = torch.promote_types(value.dtype, torch.float32)
        with torch.autocast(value.device.type, enabled=False):
            query, key = self._features(query.to(dtype)), self._features(key.to(dtype))
            weighted = query @ (key.transpose(1, 2) @ value.to(dtype))
            total_weight = query @ key.sum(dim=1).unsqueeze(-1)
            return (weighted / (total_weight + DENOMINATOR_EPS)).to(value.dtype)

    def _features(self, x: Tensor) -> Tensor:
        """Return positive features whose inner products stand in for the softmax kernel."""
        exponent = x @ self.directions.to(x.dtype).t() - (x * x).sum(dim=-1, keepdim=True) / 2
        return exponent.exp() / math.sqrt(RANDOM_FEATURES)
