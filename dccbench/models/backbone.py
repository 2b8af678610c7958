"""The backbone that DCCNet, GFNet and their rivals share. It takes any token mixer."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Literal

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

# Called as `mixer_at` does. Its module maps (B, H, W, C) to the same shape.
MixerFactory = Callable[..., nn.Module | None]
# Blocks by their places, or a count of the last ones.
Indices = int | Sequence[int]

NORM_EPS = 1e-6


def mixer_at(factory: MixerFactory, dim: int, grid: Size, layer_index: int) -> nn.Module | None:
    """A mixer is given its width and its grid, and its block's place only if it asks."""
    asks = "layer_index" in inspect.signature(factory).parameters
    return factory(dim, grid, layer_index=layer_index) if asks else factory(dim, grid)


class Block(nn.Module):
    def __init__(
        self, mixer: nn.Module | None, dim: int, mlp_ratio: float, residuals: int, drop_path: float
    ) -> None:
        super().__init__()
        self.residuals = residuals
        self.norm1 = nn.Identity() if mixer is None else nn.LayerNorm(dim, eps=NORM_EPS)
        self.mixer = mixer
        self.norm2 = nn.LayerNorm(dim, eps=NORM_EPS)
        self.mlp = Mlp(dim, int(dim * mlp_ratio))
        self.drop_path = DropPath(drop_path)
        self.mlp.apply(init_linear)

    def forward(self, x: Tensor) -> Tensor:
        mixed = x
        if self.mixer is not None:
            mixed = self.mixer(self.norm1(x))
            if self.residuals == 2:
                x = mixed = x + self.drop_path(mixed)
        update: Tensor = self.drop_path(self.mlp(self.norm2(mixed)))
        return x + update


class MixerNet(Classifier):
    """Patches, a position table, `depth` blocks, the token mean and a linear head.

    With `residuals=2` a block is `x += mix(LN x); x += MLP(LN x)`, as DCCNet's paper describes.
    With `residuals=1` it is `x += MLP(LN(mix(LN x)))`, as in GFNet. With no mixer it is `x += MLP(LN x)`.
    """

    def __init__(
        self,
        mixer: MixerFactory,
        *,
        img_size: int | Size = 224,
        patch_size: int = 16,
        in_chans: int = 3,
        num_classes: int = 1000,
        embed_dim: int = 256,
        depth: int = 12,
        mlp_ratio: float = 4.0,
        residuals: int = 2,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        if residuals not in (1, 2):
            raise ValueError(f"residuals must be 1 or 2, not {residuals!r}")
        check_counts(patch_size=patch_size, embed_dim=embed_dim, depth=depth)
        if not isinstance(mlp_ratio, int | float) or mlp_ratio * embed_dim < 1:
            raise ValueError(f"mlp_ratio must be a number above 0, not {mlp_ratio!r}")
        super().__init__(img_size, patch_size, embed_dim)
        grid = self.grid_at(patch_size)
        self.embed_dim = embed_dim
        self.patch_embed = PatchEmbed(img_size, patch_size, in_chans, embed_dim, output_fmt="NHWC")
        self.pos_embed = learned_tokens(math.prod(grid), embed_dim)
        self.blocks = nn.Sequential(
            *(
                Block(mixer_at(mixer, embed_dim, grid, index), embed_dim, mlp_ratio, residuals, rate)
                for index, rate in enumerate(drop_path_rates(drop_path_rate, depth))
            )
        )
        self.norm: nn.Module = nn.LayerNorm(embed_dim, eps=NORM_EPS)
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes)
        self.grad_checkpointing = False
        self.feature_info = [
            {"module": f"blocks.{index}", "num_chs": embed_dim, "reduction": patch_size}
            for index in range(depth)
        ]

    def no_weight_decay(self) -> set[str]:
        """A mixer's own parameters decay, whatever their names."""
        return {"pos_embed"}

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
                y = self.norm(x) if norm else x
                outputs.append(y.flatten(1, 2) if output_fmt == "NLC" else y.permute(0, 3, 1, 2).contiguous())
        return outputs if intermediates_only else (self.norm(x).flatten(1, 2), outputs)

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

    def _embed(self, images: Tensor) -> Tensor:
        x: Tensor = self.patch_embed(images)
        return (x + self.pos_embed.view(1, *x.shape[1:])).contiguous()

    def _through(self, block: nn.Module, x: Tensor) -> Tensor:
        y: Tensor = checkpoint(block, x) if self.grad_checkpointing else block(x)
        return y

    def pool(self, tokens: Tensor) -> Tensor:
        pooled: Tensor = self.head_drop(tokens.mean(dim=1))
        return pooled
