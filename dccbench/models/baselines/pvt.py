"""PVT (version 1): four stages, whose attention reads its keys and values from a coarser grid."""

import math
from typing import NamedTuple, cast

from timm.layers import DropPath, Mlp, PatchEmbed
from timm.models.pvt_v2 import Attention
from torch import Tensor, nn

from dccbench.models.classifier import (
    Classifier,
    Size,
    check_counts,
    drop_path_rates,
    init_linear,
    learned_tokens,
    prepend,
    resize_table,
    to_map,
)

NORM_EPS = 1e-6


class StageShape(NamedTuple):
    width: int
    heads: int
    mlp_ratio: int
    key_stride: int


STAGES = (
    StageShape(64, 1, 8, 8),
    StageShape(128, 2, 8, 4),
    StageShape(320, 5, 4, 2),
    StageShape(512, 8, 4, 1),
)
# Of each stage's grid, in the network's ImageNet form.
IMAGENET_STRIDES = (4, 8, 16, 32)


class PVTBlock(nn.Module):
    def __init__(self, shape: StageShape, grid: Size, drop_path: float) -> None:
        super().__init__()
        self.grid = grid
        self.norm1 = nn.LayerNorm(shape.width, eps=NORM_EPS)
        # Version 2 left this layer as it was.
        self.attn = Attention(shape.width, shape.heads, sr_ratio=shape.key_stride, qkv_bias=True)
        self.norm2 = nn.LayerNorm(shape.width, eps=NORM_EPS)
        self.mlp = Mlp(shape.width, shape.width * shape.mlp_ratio)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attn(self.norm1(x), self.grid))
        output: Tensor = x + self.drop_path(self.mlp(self.norm2(x)))
        return output


class Stage(nn.Module):
    """Maps (B, C, H, W) to the next stage's map, or in the last stage to tokens led by the class token."""

    def __init__(
        self, patch_embed: PatchEmbed, shape: StageShape, table_grid: Size, rates: list[float], last: bool
    ) -> None:
        super().__init__()
        self.patch_embed = patch_embed
        self.grid = cast(Size, patch_embed.grid_size)
        self.table_grid = table_grid
        self.class_tokens = int(last)
        self.cls_token = learned_tokens(1, shape.width) if last else None
        self.pos_embed = learned_tokens(self.class_tokens + math.prod(table_grid), shape.width)
        self.blocks = nn.Sequential(*(PVTBlock(shape, self.grid, rate) for rate in rates))

    def forward(self, x: Tensor) -> Tensor:
        table: Tensor = self.pos_embed
        if self.table_grid != self.grid:
            table = resize_table(table, self.table_grid, self.grid, "bilinear")
        tokens = self.patch_embed(x)
        if self.cls_token is None:
            return to_map(self.blocks(tokens + table), self.grid)
        with_class: Tensor = self.blocks(prepend(self.cls_token, tokens) + table)
        return with_class


class PVT(Classifier):
    """The defaults are PVT-T. `patch_size` is the first stage's; the others' is 2.

    Position tables fit the real grids unless `table_size` is given. They are then as large as the official
    code makes them for images of that size, and are resized in each forward pass. That code gives stages
    2 to 4 their ImageNet strides whatever the first patch is.
    """

    def __init__(
        self,
        *,
        img_size: int | Size = 224,
        patch_size: int = 4,
        in_chans: int = 3,
        num_classes: int = 1000,
        stage_depth: int = 2,
        table_size: int | None = None,
        drop_path_rate: float = 0.0,
    ) -> None:
        check_counts(patch_size=patch_size, stage_depth=stage_depth)
        strides = [patch_size * 2**index for index in range(len(STAGES))]
        super().__init__(img_size, strides[-1], STAGES[-1].width)
        self.reset_classifier(num_classes)
        grids = [self.grid_at(stride) for stride in strides]
        table_grids = grids if table_size is None else _official_table_grids(table_size, patch_size)
        rates = drop_path_rates(drop_path_rate, stage_depth * len(STAGES))

        self.stages = nn.Sequential()
        size, patch, width = self.img_size, patch_size, in_chans
        for index, shape in enumerate(STAGES):
            patch_embed = PatchEmbed(size, patch, width, shape.width, norm_layer=nn.LayerNorm)
            own_rates = rates[index * stage_depth : (index + 1) * stage_depth]
            self.stages.append(Stage(patch_embed, shape, table_grids[index], own_rates, shape is STAGES[-1]))
            size, patch, width = grids[index], 2, shape.width
        self.norm = nn.LayerNorm(width, eps=NORM_EPS)
        self.apply(init_linear)

    def forward_features(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.norm(self.stages(images))
        return tokens


def _official_table_grids(table_size: int, patch_size: int) -> list[Size]:
    check_counts(table_size=table_size)
    multiple = math.lcm(patch_size, IMAGENET_STRIDES[-1])
    if table_size % multiple:
        raise ValueError(f"table_size must be a multiple of {multiple}, not {table_size}")
    return [(table_size // stride, table_size // stride) for stride in (patch_size, *IMAGENET_STRIDES[1:])]
