"""Bring one image to the model's size, on the host. Pixels are uint8, (H, W, 3)."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from dccbench.data.decode import BadImageError, decode_jpeg, plain_jpeg_size, upright_turn
from dccbench.data.splits import EncodedSplit, Split

ATTEMPTS = 10
MAX_ASPECT = 4 / 3
# Uniform numbers that each kind of crop needs for one image: a position, then each attempt's area and aspect.
CROP_DRAWS = {"none": 0, "pad": 2, "random_resized": 2 + 2 * ATTEMPTS}
# The factors by which libjpeg shrinks an image for less than the cost of decoding it whole.
_JPEG_REDUCTIONS = (8, 4, 2)
_QUARTER_TURNS = (
    *(Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270),
    *(Image.Transpose.TRANSPOSE, Image.Transpose.TRANSVERSE),
)


@dataclass(frozen=True)
class Framing:
    """A random resized crop where `min_area` is set, and otherwise timm's evaluation crop."""

    size: int
    centre_share: float = 1.0
    min_area: float | None = None
    interpolation: str = "bicubic"
    mode: str = "center"
    width: int | None = None  # where it is not `size`
    border_colour: tuple[float, ...] = (0.0, 0.0, 0.0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.width or self.size


def evaluation_crop(image: Image.Image, framing: Framing) -> Tensor:
    return torch.as_tensor(_timm_transform(framing)(image)).permute(1, 2, 0)


@functools.cache
def _timm_transform(framing: Framing) -> Callable[[Image.Image], Tensor]:
    from timm.data.transforms_factory import transforms_imagenet_eval

    transform: Callable[[Image.Image], Tensor] = transforms_imagenet_eval(
        framing.shape,
        crop_pct=framing.centre_share,
        crop_mode=framing.mode,
        interpolation=framing.interpolation,
        mean=framing.border_colour,
        use_prefetcher=True,  # which leaves the pixels as uint8
    )
    return transform


def random_box(
    width: int, height: int, min_area: float, uniform: NDArray[np.float64]
) -> tuple[int, int, int, int]:
    """Return the first drawn box that fits, or else the largest central one of an allowed shape."""
    across, down, *attempts = uniform.tolist()
    for area_draw, aspect_draw in zip(attempts[::2], attempts[1::2], strict=True):
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = MAX_ASPECT ** (2 * aspect_draw - 1)
        box_width, box_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            left, top = int(across * (width - box_width + 1)), int(down * (height - box_height + 1))
            break
    else:
        box_width, box_height = min(width, round(height * MAX_ASPECT)), min(height, round(width * MAX_ASPECT))
        left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def random_resized_crop(
    split: Split, index: int, size: int, min_area: float, uniform: NDArray[np.float64]
) -> Tensor:
    if isinstance(split, EncodedSplit):
        content = split.encoded(index)
        try:
            crop = _crop_jpeg(content, split.decoding.upright, size, min_area, uniform)
        except BadImageError as cause:
            raise split.unreadable(index, cause) from None
        if crop is None:
            crop = _crop_image(split.decode(index, content), min_area, uniform)
    else:
        crop = _crop_image(split.image(index), min_area, uniform)
    # On channels-last uint8, torch applies Pillow's bicubic filter several times faster than Pillow.
    batch = torch.from_numpy(np.ascontiguousarray(crop))[None].permute(0, 3, 1, 2)
    resized: Tensor = F.interpolate(batch, (size, size), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0)


def _crop_image(image: Image.Image, min_area: float, uniform: NDArray[np.float64]) -> NDArray[np.uint8]:
    return np.array(image.crop(random_box(*image.size, min_area, uniform)))


def _crop_jpeg(
    content: bytes, upright: bool, size: int, min_area: float, uniform: NDArray[np.float64]
) -> NDArray[np.uint8] | None:
    """Decode at the lowest resolution that leaves the box at least `size` each way."""
    if (full_size := plain_jpeg_size(content)) is None:
        return None
    turn = upright_turn(content) if upright else None
    width, height = full_size[::-1] if turn in _QUARTER_TURNS else full_size
    left, top, right, bottom = random_box(width, height, min_area, uniform)
    short_side = min(right - left, bottom - top)
    reduction = next((factor for factor in _JPEG_REDUCTIONS if short_side >= factor * size), 1)
    pixels = decode_jpeg(content, *(-(-side // reduction) for side in full_size))
    if pixels is None:
        return None
    if turn is not None:
        pixels = np.array(Image.fromarray(pixels).transpose(turn))
    down, across = pixels.shape[0] / height, pixels.shape[1] / width
    rows = slice(int(top * down), max(round(bottom * down), int(top * down) + 1))
    columns = slice(int(left * across), max(round(right * across), int(left * across) + 1))
    return pixels[rows, columns]
