"""The network that DCCNet and GFNet share. It takes any token mixer."""

from collections.abc import Callable

import torch
from timm.layers import DropPath, Mlp, PatchEmbed, to_2tuple, trunc_normal_
from torch import Tensor, nn

# Called with the width and the token grid; its module maps (B, H, W, C) to the same shape.
MixerFactory = Callable[[int, tuple[int, int]], nn.Module | None]

NORM_EPS = 1e-6
INIT_STD = 0.02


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
        _init_linear(self.mlp.fc1)
        _init_linear(self.mlp.fc2)

    def forward(self, x: Tensor) -> Tensor:
        mixed = x
        if self.mixer is not None:
            mixed = self.mixer(self.norm1(x))
            if self.residuals == 2:
                x = mixed = x + self.drop_path(mixed)
        update: Tensor = self.drop_path(self.mlp(self.norm2(mixed)))
        return x + update


class MixerNet(nn.Module):
    """Patches, a position table, `depth` blocks, the token mean and a linear head.

    With `residuals=2` a block is `x += mix(LN x); x += MLP(LN x)`, as DCCNet's paper describes.
    With `residuals=1` it is `x += MLP(LN(mix(LN x)))`, as in GFNet. With no mixer it is `x += MLP(LN x)`.
    """

    def __init__(
        self,
        mixer: MixerFactory,
        *,
        img_size: int | tuple[int, int] = 224,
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
        super().__init__()
        if residuals not in (1, 2):
            raise ValueError(f"residuals must be 1 or 2, not {residuals!r}")
        for name, value in (("patch_size", patch_size), ("embed_dim", embed_dim), ("depth", depth)):
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
        if not isinstance(mlp_ratio, int | float) or mlp_ratio * embed_dim < 1:
            raise ValueError(f"mlp_ratio must be a number above 0, not {mlp_ratio!r}")
        height, width = to_2tuple(img_size)
        grid = (height // patch_size, width // patch_size)
        self.num_features = self.embed_dim = embed_dim
        self.patch_embed = PatchEmbed(img_size, patch_size, in_chans, embed_dim, output_fmt="NHWC")
        self.pos_embed = nn.Parameter(
            trunc_normal_(torch.empty(1, grid[0] * grid[1], embed_dim), std=INIT_STD)
        )
        rates = [drop_path_rate * index / max(depth - 1, 1) for index in range(depth)]
        self.blocks = nn.Sequential(
            *(Block(mixer(embed_dim, grid), embed_dim, mlp_ratio, residuals, rate) for rate in rates)
        )
        self.norm = nn.LayerNorm(embed_dim, eps=NORM_EPS)
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes)

    def no_weight_decay(self) -> set[str]:
        return {"pos_embed"}

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = _init_linear(nn.Linear(self.embed_dim, num_classes)) if num_classes else nn.Identity()

    def forward_features(self, images: Tensor) -> Tensor:
        """Map images (B, 3, height, width) to normalised tokens (B, N, C)."""
        x = self.patch_embed(images)
        x = (x + self.pos_embed.view(1, *x.shape[1:])).contiguous()
        tokens: Tensor = self.norm(self.blocks(x))
        return tokens.flatten(1, 2)

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        pooled: Tensor = self.head_drop(tokens.mean(dim=1))
        return pooled if pre_logits else self.head(pooled)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def _init_linear(layer: nn.Module) -> nn.Module:
    assert isinstance(layer, nn.Linear)
    trunc_normal_(layer.weight, std=INIT_STD)
    nn.init.zeros_(layer.bias)
    return layer
