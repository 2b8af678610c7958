"""What every network written here shares: the head, the checks on its arguments, and handling tokens."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from timm.layers import to_2tuple, trunc_normal_
from torch import Tensor, nn
from torch.nn import functional as F

Size = tuple[int, int]
Interpolation = Literal["bilinear", "bicubic"]

INIT_STD = 0.02


class Classifier(nn.Module, ABC):
    """A classifier for one image size, with the methods that timm's tools call.

    A subclass makes the head with `reset_classifier`. When it does so sets the order of its parameters, by
    which checkpoints store the optimiser's state, and the weights that a seed gives.
    """

    def __init__(self, img_size: int | Size, stride: int, width: int) -> None:
        super().__init__()
        self.img_size: Size = tuple(to_2tuple(img_size))
        for side in self.img_size:
            if side < stride or side % stride:
                raise ValueError(
                    f"its total stride of {stride} px does not divide the image size, {side}. "
                    f"Use an image_size that is a multiple of {stride}"
                )
        self.num_features = width

    def grid_at(self, stride: int) -> Size:
        return self.img_size[0] // stride, self.img_size[1] // stride

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith(("pos_embed", "cls_token"))}

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head: nn.Module = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        init_linear(self.head)

    @abstractmethod
    def forward_features(self, images: Tensor) -> Tensor:
        """Map images (B, 3, height, width) to tokens (B, N, C)."""

    def pool(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = self.pool(tokens)
        return pooled if pre_logits else self.head(pooled)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-2:] != self.img_size:
            raise ValueError(f"built for images of size {self.img_size}, not {tuple(images.shape[-2:])}")
        return self.forward_head(self.forward_features(images))


def check_counts(**counts: int) -> None:
    for name, value in counts.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a whole number above 0, not {value!r}")


def init_linear(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        trunc_normal_(module.weight, std=INIT_STD)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def learned_tokens(count: int, width: int) -> nn.Parameter:
    """Return a class token or a position table, (1, count, width)."""
    return nn.Parameter(trunc_normal_(torch.empty(1, count, width), std=INIT_STD))


def resize_table(table: Tensor, old: Size, new: Size, mode: Interpolation) -> Tensor:
    """Resize the last H·W rows of (1, rows, C). Any rows before them belong to class tokens, and stay."""
    cells = old[0] * old[1]
    as_map = table[:, -cells:].transpose(1, 2).reshape(1, -1, *old)
    resized = F.interpolate(as_map, size=new, mode=mode, align_corners=False)
    return torch.cat([table[:, :-cells], resized.flatten(2).transpose(1, 2)], dim=1)


def drop_path_rates(last: float, depth: int) -> list[float]:
    return [last * index / max(depth - 1, 1) for index in range(depth)]


def prepend(token: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([token.expand(tokens.shape[0], -1, -1), tokens], dim=1)


def to_map(tokens: Tensor, grid: Size) -> Tensor:
    """(B, H·W, C) -> (B, C, H, W)."""
    return tokens.transpose(1, 2).reshape(-1, tokens.shape[2], *grid)


def to_tokens(feature_map: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H·W, C)."""
    return feature_map.flatten(2).transpose(1, 2)
