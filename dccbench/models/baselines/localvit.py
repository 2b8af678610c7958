"""LocalViT: a ViT whose MLP is an inverted residual with a depthwise convolution."""

import math

import torch
from timm.layers import Attention, DropPath, PatchEmbed
from torch import Tensor, nn
from torch.nn import functional as F

from dccbench.models.classifier import (
    Classifier,
    Size,
    check_counts,
    drop_path_rates,
    init_linear,
    learned_tokens,
    prepend,
    to_map,
    to_tokens,
)

NORM_EPS = 1e-6
EXPANSION = 4
GATE_WIDTH = 4


class ChannelGate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, GATE_WIDTH)
        self.fc2 = nn.Linear(GATE_WIDTH, width)

    def forward(self, x: Tensor) -> Tensor:
        gate = F.hardsigmoid(self.fc2(F.relu(self.fc1(x.mean(dim=(2, 3))))))
        return x * gate[:, :, None, None]


class LocalViTBlock(nn.Module):
    def __init__(self, width: int, heads: int, grid: Size, drop_path: float) -> None:
        super().__init__()
        hidden = EXPANSION * width
        self.grid = grid
        self.norm1 = nn.LayerNorm(width, eps=NORM_EPS)
        self.attn = Attention(width, heads, qkv_bias=True)
        self.drop_path = DropPath(drop_path)
        self.mlp = nn.Sequential(
            nn.Conv2d(width, hidden, 1, bias=False),
            nn.BatchNorm2d(hidden),
            nn.Hardswish(),
            nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden, bias=False),
            nn.BatchNorm2d(hidden),
            nn.Hardswish(),
            ChannelGate(hidden),
            nn.Conv2d(hidden, width, 1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attn(self.norm1(x)))
        # The class token has no place on the grid, so it skips the convolutions.
        patches = to_map(x[:, 1:], self.grid)
        return torch.cat([x[:, :1], to_tokens(patches + self.mlp(patches))], dim=1)


class LocalViT(Classifier):
    """The defaults are LocalViT-T."""

    def __init__(
        self,
        *,
        img_size: int | Size = 224,
        patch_size: int = 16,
        in_chans: int = 3,
        num_classes: int = 1000,
        embed_dim: int = 192,
        depth: int = 12,
        num_heads: int = 4,
        drop_path_rate: float = 0.0,
    ) -> None:
        check_counts(patch_size=patch_size, embed_dim=embed_dim, depth=depth, num_heads=num_heads)
        super().__init__(img_size, patch_size, embed_dim)
        self.reset_classifier(num_classes)
        self.grid = self.grid_at(patch_size)
        self.patch_embed = PatchEmbed(img_size, patch_size, in_chans, embed_dim)
        self.cls_token = learned_tokens(1, embed_dim)
        self.pos_embed = learned_tokens(1 + math.prod(self.grid), embed_dim)
        rates = drop_path_rates(drop_path_rate, depth)
        self.blocks = nn.Sequential(*(LocalViTBlock(embed_dim, num_heads, self.grid, rate) for rate in rates))
        self.norm = nn.LayerNorm(embed_dim, eps=NORM_EPS)
        self.apply(init_linear)

    def forward_features(self, images: Tensor) -> Tensor:
        x = prepend(self.cls_token, self.patch_embed(images)) + self.pos_embed
        tokens: Tensor = self.norm(self.blocks(x))
        return tokens
