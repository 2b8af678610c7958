"""Choose the box of a random resized crop."""

import math

import numpy as np
from numpy.typing import NDArray

ATTEMPTS = 10
MAX_ASPECT = 4 / 3
# Uniform numbers that each kind of crop needs for one image: a position, then each attempt's area and aspect.
CROP_DRAWS = {"none": 0, "pad": 2, "random_resized": 2 + 2 * ATTEMPTS}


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
