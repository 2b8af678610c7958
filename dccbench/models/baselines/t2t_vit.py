"""T2T-ViT: a ViT whose tokens come from three overlapping unfolds, with a performer between each."""

import math

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from dccbench.models.baselines import performer
from dccbench.models.classifier import (
    Classifier,
    Size,
    check_counts,
    drop_path_rates,
    init_linear,
    learned_tokens,
    prepend,
    to_map,
)

STRIDE = 16


class TokensToToken(nn.Module):
    def __init__(self, in_chans: int, width: int, grids: tuple[Size, Size]) -> None:
        super().__init__()
        self.grids = grids
        self.performer1 = performer.Performer(in_chans * 7 * 7)
        self.performer2 = performer.Performer(performer.WIDTH * 3 * 3)
        self.proj = nn.Linear(performer.WIDTH * 3 * 3, width)

    def forward(self, images: Tensor) -> Tensor:
        x = F.unfold(images, 7, stride=4, padding=2).transpose(1, 2)
        for unit, grid in zip((self.performer1, self.performer2), self.grids, strict=True):
            x = F.unfold(to_map(unit(x), grid), 3, stride=2, padding=1).transpose(1, 2)
        tokens: Tensor = self.proj(x)
        return tokens


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class T2TViT(Classifier):
    """The defaults are T2T-ViT-7. `attention_scale` replaces the usual 1/√(head width)."""

    def __init__(
        self,
        *,
        img_size: int | Size = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        embed_dim: int = 256,
        depth: int = 7,
        num_heads: int = 4,
        mlp_ratio: float = 2.0,
        attention_scale: float | None = None,
        drop_path_rate: float = 0.0,
    ) -> None:
        check_counts(embed_dim=embed_dim, depth=depth, num_heads=num_heads)
        super().__init__(img_size, STRIDE, embed_dim)
        self.reset_classifier(num_classes)
        self.patch_embed = TokensToToken(in_chans, embed_dim, (self.grid_at(4), self.grid_at(8)))
        self.cls_token = learned_tokens(1, embed_dim)
        table = _sinusoids(1 + math.prod(self.grid_at(STRIDE)), embed_dim)
        self.pos_embed = nn.Parameter(table, requires_grad=False)
        blocks = [
            Block(embed_dim, num_heads, mlp_ratio, qkv_bias=False, drop_path=rate, norm_layer=nn.LayerNorm)
            for rate in drop_path_rates(drop_path_rate, depth)
        ]
        if attention_scale is not None:
            for block in blocks:
                # timm's fused attention ignores its `scale`, so the queries carry the difference.
                block.attn.add_module("q_norm", Scale(attention_scale * math.sqrt(embed_dim // num_heads)))
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(embed_dim)
        self.apply(init_linear)

    def forward_features(self, images: Tensor) -> Tensor:
        x = prepend(self.cls_token, self.patch_embed(images)) + self.pos_embed
        tokens: Tensor = self.norm(self.blocks(x))
        return tokens


def _sinusoids(count: int, width: int) -> Tensor:
    """Return (1, count, width): channels 2i and 2i + 1 are the sine and cosine of pos / 10000^(2i/width)."""
    channel = torch.arange(width, dtype=torch.float64)
    odd = channel % 2
    angle = torch.arange(count, dtype=torch.float64)[:, None] / 10000 ** ((channel - odd) / width)
    return torch.where(odd == 1, angle.cos(), angle.sin()).float()[None]
