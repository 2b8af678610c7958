"""Which held-out images a run got right, which is what the test set's own sampling error needs."""

import base64
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from dccbench.records.formats import Stored


class Correct(Stored):
    FILE_NAME = "correct.json"

    images: int
    # Base64 of one bit for each image, in the split's order, highest bit first.
    top1: str

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(base64.b64decode(self.top1, validate=True)) != (self.images + 7) // 8:
            raise ValueError(f"top1 does not hold {self.images} bits")
        return self

    @classmethod
    def of(cls, correct: NDArray[np.bool_]) -> Self:
        return cls(images=len(correct), top1=base64.b64encode(np.packbits(correct).tobytes()).decode())

    def flags(self) -> NDArray[np.bool_]:
        return np.unpackbits(np.frombuffer(base64.b64decode(self.top1), np.uint8), count=self.images).astype(
            bool
        )
