"""What `eval` keeps: one file for each set of weights, test set and image size."""

import re
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from dccbench.records.atomic import write_atomically
from dccbench.records.correct import Correct
from dccbench.records.formats import Code, Percent, Record, Stored, now
from dccbench.records.privacy import PortableText
from dccbench.spec.budget import Precision
from dccbench.spec.model import ModelSpec


class OutsideWeights(Record):
    """Weights that were given as `--pretrained` or `--checkpoint`, and not as a run."""

    model: ModelSpec
    # timm's name for them, or the file's name and the set in it.
    name: str
    # "run" is a checkpoint that lies in a dccbench run's folder.
    origin: Literal["timm", "file", "run"]

    @property
    def title(self) -> str:
        """Nothing shows who trained a file, so none is credited to a model's authors."""
        return f"timm's {self.name}" if self.origin == "timm" else f"the file {self.name}"

    def folder(self, out: Path, sha256: str) -> Path:
        return out / "scores" / re.sub(r"\W+", "_", f"{self.model.name} {self.name}")[:120] / sha256[:12]


class PartScore(Record):
    """The score on one set in a folder of corruptions, such as fog/3."""

    name: str
    top1: Percent
    top5: Percent
    evaluated: int


class Scores(Stored):
    FILE_NAME = "scores-{}.json"

    format_version: int = 2
    # The name of the test set's folder or file, which two test sets may share.
    data: str
    # Weights were scored on the same images, in the same order, when this is equal.
    fingerprint: str = Field(pattern=r"^[0-9a-f]{12,}$")
    # Whether the images are ImageNet-1k's validation set, whole and unaltered.
    is_imagenet_validation: bool = False
    # None for a run at the size that it was trained at.
    image_size: int | None = None
    evaluated: int
    # Whether every class that has images has equally many.
    balanced: bool
    # For a folder of corruptions, the mean over `parts`.
    top1: Percent
    top5: Percent
    parts: tuple[PartScore, ...] = ()
    # None where there are `parts`: they repeat the same pictures, which are then no independent sample.
    correct: Correct | None
    # How the test set's classes were matched to the outputs. docs/evaluation.md lists the values.
    class_order: str
    # Whether the outputs of classes that the test set lacks were left out. Version 1 never did so.
    masked: bool = False
    precision: Precision
    # None for a run's own weights.
    weights: OutsideWeights | None = None
    weights_sha256: str
    device: str
    command: tuple[PortableText, ...]
    code: Code
    libraries: dict[str, str]
    time: datetime = Field(default_factory=now)

    @model_validator(mode="after")
    def _check(self) -> Self:
        covered = self.correct.images if self.correct else sum(part.evaluated for part in self.parts)
        if covered != self.evaluated:
            raise ValueError(f"correct or parts does not cover {self.evaluated} images")
        return self

    def write(self, folder: Path, *, durable: bool = True) -> None:
        key = self.fingerprint[:12] + (f"-{self.image_size}px" if self.image_size else "")
        folder.mkdir(parents=True, exist_ok=True)
        text = self.model_dump_json(indent=1) + "\n"
        write_atomically(folder / self.FILE_NAME.format(key), text, durable=durable)


def read_scores(folder: Path) -> list[Scores]:
    """Return the scores that are kept in a run's folder, by the test set's name and then by size."""
    found = [Scores.parse(path.read_bytes(), path) for path in folder.glob(Scores.FILE_NAME.format("*"))]
    return sorted(found, key=lambda scores: (scores.data, scores.fingerprint, scores.image_size or 0))


def read_outside_scores(out: Path) -> list[Scores]:
    """Return what `eval --out` has kept in an output folder. Each has `weights` and an `image_size`."""
    return [scores for folder in sorted(out.glob("scores/*/*/")) for scores in read_scores(folder)]
