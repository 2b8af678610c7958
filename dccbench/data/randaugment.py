"""timm's `rand-…-inc1` RandAugment policy, on whole batches of uint8 images (B, 3, H, W).

The host knows which image gets which operation, so nothing here reads a value back from the device.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dccbench.runtime.hardware import upload

MAX_MAGNITUDE = 10
SKIP = -1

# Takes pixels as floats from 0 to 255, and levels (B, 1, 1, 1) from −1 to 1.
ColourOperation = Callable[[Tensor, Tensor], Tensor]


def _auto_contrast(pixels: Tensor, level: Tensor) -> Tensor:
    low, high = pixels.amin(dim=(2, 3), keepdim=True), pixels.amax(dim=(2, 3), keepdim=True)
    return torch.where(high > low, (pixels - low) * 255 / (high - low).clamp(min=1), pixels)


def _equalize(pixels: Tensor, level: Tensor) -> Tensor:
    values = pixels.flatten(2).long()
    counts = values.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, torch.ones_like(values))
    per_level = (values.shape[2] - counts.gather(2, values.amax(dim=2, keepdim=True))) // 255
    table = (counts.cumsum(2) - counts + per_level // 2) // per_level.clamp(min=1)
    return torch.where(per_level > 0, table.gather(2, values), values).view(pixels.shape)


def _posterize(pixels: Tensor, level: Tensor) -> Tensor:
    bucket = torch.exp2(4 + (4 * level.abs()).floor()).round()
    return pixels - pixels % bucket


def _solarize(pixels: Tensor, level: Tensor) -> Tensor:
    return torch.where(pixels < 256 - (256 * level.abs()).floor(), pixels, 255 - pixels)


def _solarize_add(pixels: Tensor, level: Tensor) -> Tensor:
    return torch.where(pixels < 128, pixels + (110 * level.abs()).floor(), pixels)


def _grey(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, dim=1)
    return torch.round(0.299 * red + 0.587 * green + 0.114 * blue)


def _mean_grey(pixels: Tensor) -> Tensor:
    total = _grey(pixels).sum(dim=(2, 3), keepdim=True, dtype=torch.int64)
    return (total / pixels[0, 0].numel()).round()


def _blurred(pixels: Tensor) -> Tensor:
    blurred = pixels.clone()
    if min(pixels.shape[2:]) >= 3:
        neighbourhood = F.avg_pool2d(pixels, 3, stride=1, divisor_override=1)
        blurred[..., 1:-1, 1:-1] = ((neighbourhood + 4 * pixels[..., 1:-1, 1:-1]) / 13).round()
    return blurred


def _away_from(plain_version: Callable[[Tensor], Tensor]) -> ColourOperation:
    def enhance(pixels: Tensor, level: Tensor) -> Tensor:
        plain = plain_version(pixels)
        return plain + (1 + 0.9 * level) * (pixels - plain)

    return enhance


_COLOUR_OPERATIONS: dict[str, ColourOperation] = {
    "AutoContrast": _auto_contrast,
    "Equalize": _equalize,
    "Invert": lambda pixels, level: 255 - pixels,
    "PosterizeIncreasing": _posterize,
    "SolarizeIncreasing": _solarize,
    "SolarizeAdd": _solarize_add,
    "ColorIncreasing": _away_from(_grey),
    "ContrastIncreasing": _away_from(_mean_grey),
    "BrightnessIncreasing": _away_from(torch.zeros_like),
    "SharpnessIncreasing": _away_from(_blurred),
}
_WARPS = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
OPERATIONS = (*_COLOUR_OPERATIONS, *_WARPS)


def apply_operations(
    images: Tensor, operations: NDArray[np.int64], levels: NDArray[np.float64], fill: Tensor
) -> Tensor:
    """Apply one operation to each square image. `fill` (3, 1, 1) colours what a warp uncovers."""
    order = np.argsort(operations, kind="stable")
    operations, levels = operations[order], levels[order]
    starts = np.searchsorted(operations, np.arange(len(_COLOUR_OPERATIONS) + 1)).tolist()
    rows = upload(order, images.device)
    device_levels = upload(levels.astype(np.float32), images.device).view(-1, 1, 1, 1)
    changed = [
        operation(images[rows[start:end]].float(), device_levels[start:end])
        for operation, start, end in zip(_COLOUR_OPERATIONS.values(), starts, starts[1:], strict=False)
        if end > start
    ]
    if (first_warp := starts[-1]) < len(order):
        matrices = _warp_matrices(operations[first_warp:] - len(_COLOUR_OPERATIONS), levels[first_warp:])
        changed.append(_warp(images[rows[first_warp:]].float(), upload(matrices, images.device), fill))
    if not changed:
        return images
    # The cast rounds down, as Pillow does.
    return images.index_copy(0, rows[starts[0] :], torch.cat(changed).clamp(0, 255).to(torch.uint8))


def _warp_matrices(warps: NDArray[np.int64], levels: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return (B, 2, 3) maps from output to input positions, where the image spans −1 to 1."""
    zero, one = np.zeros_like(levels), np.ones_like(levels)
    cos, sin = np.cos(np.radians(30 * levels)), np.sin(np.radians(30 * levels))
    shear, shift = 0.3 * levels, 2 * 0.45 * levels
    # Pillow rotates about the centre but shears about the top left corner, hence those offsets.
    by_warp = [
        [[cos, -sin, zero], [sin, cos, zero]],
        [[one, shear, shear], [zero, one, zero]],
        [[one, zero, zero], [shear, one, shear]],
        [[one, zero, shift], [zero, one, zero]],
        [[one, zero, zero], [zero, one, shift]],
    ]
    return np.array(by_warp, dtype=np.float32)[warps, :, :, np.arange(len(warps))]


def _warp(pixels: Tensor, matrices: Tensor, fill: Tensor) -> Tensor:
    side = pixels.shape[-1]
    centres = (2 * torch.arange(side, device=pixels.device) + 1) / side - 1
    by_x, by_y, offset = matrices[:, None, None].unbind(-1)
    grid = by_x * centres[:, None] + by_y * centres[:, None, None] + offset
    warped = F.grid_sample(pixels, grid, mode="bicubic", padding_mode="border", align_corners=False)
    return torch.where((grid.abs() <= 1).all(dim=-1)[:, None], warped.round(), fill)
