"""The backbone that DCCNet, GFNet and their rivals share: flat or a pyramid, with any token mixers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from timm.layers import DropPath, Mlp, PatchEmbed
from timm.models import checkpoint
from torch import Tensor, nn

from dccbench.models.classifier import (
    Classifier,
    Size,
    check_counts,
    drop_path_rates,
    init_linear,
    learned_tokens,
)

# Takes the width, the grid and the block's place. Its module maps (B, H, W, C) to the same shape.
MixerFactory = Callable[[int, Size, int], nn.Module | None]
# Blocks by their places, or a count of the last ones.
Indices = int | Sequence[int]
Stem = Literal["patch", "conv"]

NORM_EPS = 1e-6


class PlacedMixer(NamedTuple):
    module: nn.Module
    # (H, W, C)
    shape: tuple[int, ...]
    stage: int


def per_stage(name: str, value: Any, stages: int) -> list[Any]:
    """Return a value for each stage, from one for all of them or a list."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, stages) or not stages:
        raise ValueError(
            f"{name} has {len(values)} values, and embed_dim gives {stages} stage{'s' * (stages != 1)}. "
            "Give each stage a width and a value"
        )
    return values if len(values) == stages else values * stages


def _embedding(size: Size, stride: int, in_width: int, width: int, stem: Stem) -> PatchEmbed:
    """Maps (B, C, H, W) to (B, H / stride, W / stride, width)."""
    layer = PatchEmbed(size, stride, in_width, width, output_fmt="NHWC")
    if stem == "conv":
        # The windows overlap, as MetaFormer's do: 7 wide at stride 4, and 3 wide at stride 2.
        layer.proj = nn.Conv2d(in_width, width, max(2 * stride - 1, 3), stride, padding=max(stride // 2, 1))
    return layer


class MixerBlock(nn.Module):
    """The first block of each later stage begins with `downsample`."""

    def __init__(
        self,
        downsample: nn.Module | None,
        mixer: nn.Module | None,
        dim: int,
        mlp_ratio: float,
        residuals: int,
        drop_path: float,
    ) -> None:
        super().__init__()
        self.residuals = residuals
        self.downsample = downsample
        self.norm1 = nn.Identity() if mixer is None else nn.LayerNorm(dim, eps=NORM_EPS)
        self.mixer = mixer
        self.norm2 = nn.LayerNorm(dim, eps=NORM_EPS)
        self.mlp = Mlp(dim, int(dim * mlp_ratio))
        self.drop_path = DropPath(drop_path)
        self.mlp.apply(init_linear)

    def forward(self, x: Tensor) -> Tensor:
        if self.downsample is not None:
            # The residual stream keeps its precision, whatever autocast gave the convolution.
            x = self.downsample(x.permute(0, 3, 1, 2)).to(x.dtype).contiguous()
        mixed = x
        if self.mixer is not None:
            mixed = self.mixer(self.norm1(x))
            if self.residuals == 2:
                x = mixed = x + self.drop_path(mixed)
        update: Tensor = self.drop_path(self.mlp(self.norm2(mixed)))
        return x + update


class MixerNet(Classifier):
    """A stem, a position table, stages of blocks, the token mean and a linear head.

    There is a stage for each of `mixers`, and each after the first halves the grid.
    With `residuals=2` a block is `x += mix(LN x); x += MLP(LN x)`, as DCCNet's paper describes.
    With `residuals=1` it is `x += MLP(LN(mix(LN x)))`, as in GFNet. With no mixer it is `x += MLP(LN x)`.
    """

    def __init__(
        self,
        mixers: Sequence[MixerFactory],
        *,
        img_size: int | Size = 224,
        patch_size: int = 16,
        stem: Stem = "patch",
        in_chans: int = 3,
        num_classes: int = 1000,
        embed_dim: int | Sequence[int] = 256,
        depth: int | Sequence[int] = 12,
        mlp_ratio: float | Sequence[float] = 4.0,
        residuals: int = 2,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        if residuals not in (1, 2):
            raise ValueError(f"residuals must be 1 or 2, not {residuals!r}")
        if stem not in ("patch", "conv"):
            raise ValueError(f"stem must be 'patch' or 'conv', not {stem!r}")
        widths = per_stage("embed_dim", embed_dim, len(mixers))
        depths = per_stage("depth", depth, len(mixers))
        ratios = per_stage("mlp_ratio", mlp_ratio, len(mixers))
        for width, count, ratio in zip(widths, depths, ratios, strict=True):
            check_counts(patch_size=patch_size, embed_dim=width, depth=count)
            if not isinstance(ratio, int | float) or ratio * width < 1:
                raise ValueError(f"mlp_ratio must be a number above 0, not {ratio!r}")
        strides = [patch_size * 2**stage for stage in range(len(mixers))]
        super().__init__(img_size, strides[-1], widths[-1])
        grids = [self.grid_at(stride) for stride in strides]
        self.embed_dim = widths[-1]
        self.patch_embed = _embedding(self.img_size, patch_size, in_chans, widths[0], stem)
        self.pos_embed = learned_tokens(math.prod(grids[0]), widths[0])
        # Of each block.
        self.stage_of = [stage for stage, count in enumerate(depths) for _ in range(count)]
        self._token_shapes = [(*grid, width) for grid, width in zip(grids, widths, strict=True)]
        self.blocks, rates = nn.Sequential(), drop_path_rates(drop_path_rate, sum(depths))
        for index, stage in enumerate(self.stage_of):
            width, downsample = widths[stage], None
            if stage and index == self.stage_of.index(stage):
                downsample = _embedding(grids[stage - 1], 2, widths[stage - 1], width, stem)
            mixer = mixers[stage](width, grids[stage], index)
            self.blocks.append(MixerBlock(downsample, mixer, width, ratios[stage], residuals, rates[index]))
        self.norm: nn.Module = nn.LayerNorm(widths[-1], eps=NORM_EPS)
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes)
        self.grad_checkpointing = False
        self.feature_info = [
            {"module": f"blocks.{index}", "num_chs": widths[stage], "reduction": strides[stage]}
            for index, stage in enumerate(self.stage_of)
        ]

    def mixers(self) -> list[PlacedMixer]:
        return [
            PlacedMixer(block.mixer, self._token_shapes[stage], stage)
            for block, stage in zip(self.blocks, self.stage_of, strict=False)
            if isinstance(block.mixer, nn.Module)
        ]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def forward_features(self, images: Tensor) -> Tensor:
        """Map images (B, 3, height, width) to normalised tokens (B, N, C)."""
        x = self._embed(images)
        if self.grad_checkpointing:
            for block in self.blocks:
                x = self._through(block, x)
        else:
            x = self.blocks(x)  # as a whole, so that its hooks fire
        tokens: Tensor = self.norm(x)
        return tokens.flatten(1, 2)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: Indices | None = None,
        *,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: Literal["NCHW", "NLC"] = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return the final tokens and the chosen blocks' outputs, as timm's ViT does."""
        if output_fmt not in ("NCHW", "NLC"):
            raise ValueError(f"output_fmt must be 'NCHW' or 'NLC', not {output_fmt!r}")
        taken = self._places(indices)
        x, outputs = self._embed(x), []
        for index, block in enumerate(self.blocks[: max(taken) + 1] if stop_early else self.blocks):
            x = self._through(block, x)
            if index in taken:
                y = self._normalised(x) if norm else x
                outputs.append(y.flatten(1, 2) if output_fmt == "NLC" else y.permute(0, 3, 1, 2).contiguous())
        return outputs if intermediates_only else (self._normalised(x).flatten(1, 2), outputs)

    def prune_intermediate_layers(
        self, indices: Indices = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop what follows the last chosen block, and return the chosen blocks' places."""
        taken = self._places(indices)
        del self.blocks[max(taken) + 1 :]
        if prune_norm:
            self.norm = nn.Identity()
        if prune_head:
            self.reset_classifier(0)
        return taken

    def _places(self, indices: Indices | None) -> list[int]:
        depth = len(self.blocks)
        if indices is None:
            indices = depth
        chosen = range(-indices, 0) if isinstance(indices, int) else indices
        if not chosen or not all(-depth <= index < depth for index in chosen):
            raise ValueError(f"indices must choose among {depth} blocks, not {indices!r}")
        return [index % depth for index in chosen]

    def _normalised(self, x: Tensor) -> Tensor:
        """The final norm is the last stage's alone."""
        return self.norm(x) if x.shape[1:] == self._token_shapes[-1] else x

    def _embed(self, images: Tensor) -> Tensor:
        x: Tensor = self.patch_embed(images)
        return (x + self.pos_embed.view(1, *x.shape[1:])).contiguous()

    def _through(self, block: nn.Module, x: Tensor) -> Tensor:
        y: Tensor = checkpoint(block, x) if self.grad_checkpointing else block(x)
        return y

    def pool(self, tokens: Tensor) -> Tensor:
        pooled: Tensor = self.head_drop(tokens.mean(dim=1))
        return pooled
