"""ViTAE: three reduction stages of dilated convolutions, then attention with convolutions beside it."""

import torch
from timm.layers import Attention, DropPath, Mlp
from torch import Tensor, nn
from torch.nn import functional as F

from dccbench.models.baselines import performer
from dccbench.models.classifier import (
    Classifier,
    Size,
    check_counts,
    drop_path_rates,
    init_linear,
    to_map,
    to_tokens,
)

STRIDE = 16
WIDTH = 256
HEADS = 4
GROUPS = 64
NORM_EPS = 1e-6


class Pyramid(nn.Module):
    """One strided convolution for each padding, dilated by 1, 2, …, and joined on channels."""

    def __init__(self, in_width: int, each_width: int, kernel: int, stride: int, pads: list[int]) -> None:
        super().__init__()
        self.width = each_width * len(pads)
        self.convs = nn.ModuleList(
            nn.Conv2d(in_width, each_width, kernel, stride, pad, dilation)
            for dilation, pad in enumerate(pads, start=1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(torch.cat([conv(x) for conv in self.convs], dim=1))


class Reduction(nn.Module):
    """A performer over the pyramid's tokens, beside three convolutions of the same input."""

    def __init__(self, in_width: int, kernel: int, stride: int, pads: list[int], grid: Size) -> None:
        super().__init__()
        width = performer.WIDTH
        self.grid = grid
        self.pyramid = Pyramid(in_width, width, kernel, stride, pads)
        self.conv = nn.Sequential(
            nn.Conv2d(in_width, width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, stride=stride // 2, padding=1),
            nn.BatchNorm2d(width),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.SiLU(),
        )
        self.performer = performer.Performer(self.pyramid.width)

    def forward(self, x: Tensor) -> Tensor:
        return to_map(self.performer(to_tokens(self.pyramid(x)), to_tokens(self.conv(x))), self.grid)


class Block(nn.Module):
    def __init__(self, grid: Size, drop_path: float) -> None:
        super().__init__()
        hidden = 2 * WIDTH
        self.grid = grid
        self.norm1 = nn.LayerNorm(WIDTH, eps=NORM_EPS)
        self.attn = Attention(WIDTH, HEADS, qkv_bias=True)
        self.conv = nn.Sequential(
            nn.Conv2d(WIDTH, hidden, 3, padding=1, groups=GROUPS),
            nn.BatchNorm2d(hidden),
            nn.SiLU(),
            nn.Conv2d(hidden, WIDTH, 3, padding=1, groups=GROUPS),
            nn.BatchNorm2d(WIDTH),
            nn.SiLU(),
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=GROUPS),
            nn.SiLU(),
        )
        self.norm2 = nn.LayerNorm(WIDTH, eps=NORM_EPS)
        self.mlp = Mlp(WIDTH, hidden)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        local = to_tokens(self.conv(to_map(x, self.grid)))
        x = x + self.drop_path(self.attn(self.norm1(x))) + self.drop_path(local)
        output: Tensor = x + self.drop_path(self.mlp(self.norm2(x)))
        return output


class ViTAE(Classifier):
    """The defaults are ViTAE-T. It has no class token, position table or final norm."""

    def __init__(
        self,
        *,
        img_size: int | Size = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        depth: int = 7,
        drop_path_rate: float = 0.0,
    ) -> None:
        check_counts(depth=depth)
        super().__init__(img_size, STRIDE, WIDTH)
        self.reset_classifier(num_classes)
        self.patch_embed = nn.Sequential(
            Reduction(in_chans, kernel=7, stride=4, pads=[2, 5, 8, 11], grid=self.grid_at(4)),
            Reduction(performer.WIDTH, kernel=3, stride=2, pads=[1, 2, 3], grid=self.grid_at(8)),
            Pyramid(performer.WIDTH, WIDTH // 2, kernel=3, stride=2, pads=[1, 2]),
        )
        rates = drop_path_rates(drop_path_rate, depth)
        self.blocks = nn.Sequential(*(Block(self.grid_at(STRIDE), rate) for rate in rates))
        self.apply(init_linear)

    def forward_features(self, images: Tensor) -> Tensor:
        # Under autocast nothing else here is fp32, and the residual stream would stay in half precision.
        x = to_tokens(self.patch_embed(images)).to(images.dtype)
        tokens: Tensor = self.blocks(x)
        return tokens

    def pool(self, tokens: Tensor) -> Tensor:
        return tokens.mean(dim=1)
