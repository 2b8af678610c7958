"""The handwritten digits that ship with scikit-learn: 1,797 images of 8×8 pixels."""

import numpy as np

from dccbench.data.splits import DecodedSplit, Source

HOLD_OUT_EVERY = 5
BRIGHTEST = 16


def open_digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.rint(digits.images * (255 / BRIGHTEST)).astype(np.uint8)
    pixels = np.repeat(grey[..., None], 3, axis=-1)
    labels = digits.target.astype(np.int64)
    held_out = np.arange(len(labels)) % HOLD_OUT_EVERY == 0
    classes = tuple(map(str, digits.target_names))
    return Source(
        layout="digits",
        classes=classes,
        train=DecodedSplit(pixels[~held_out], labels[~held_out]),
        held_out=DecodedSplit(pixels[held_out], labels[held_out]),
        stored_order=classes,
    )
