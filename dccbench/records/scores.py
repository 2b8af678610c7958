"""A finished run's scores on a further test set. Each test set has one file in the run's folder."""

from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from dccbench.records.atomic import write_atomically
from dccbench.records.correct import Correct
from dccbench.records.formats import Code, Percent, Stored, now
from dccbench.spec.budget import Precision


class Scores(Stored):
    FILE_NAME = "scores-{}.json"

    # The name of the test set's folder or file, which two test sets may share.
    data: str
    # Runs were scored on the same images, in the same order, when this is equal.
    fingerprint: str = Field(pattern=r"^[0-9a-f]{12,}$")
    evaluated: int
    # Whether every class that has images has equally many.
    balanced: bool
    top1: Percent
    top5: Percent
    correct: Correct
    # How the test set's classes were matched to the outputs. docs/evaluation.md lists the values.
    class_order: str
    precision: Precision
    weights_sha256: str
    device: str
    command: tuple[str, ...]
    code: Code
    libraries: dict[str, str]
    time: datetime = Field(default_factory=now)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.correct.images != self.evaluated:
            raise ValueError(f"correct does not cover {self.evaluated} images")
        return self

    def write(self, folder: Path, *, durable: bool = True) -> None:
        path = folder / self.FILE_NAME.format(self.fingerprint[:12])
        write_atomically(path, self.model_dump_json(indent=1) + "\n", durable=durable)


def read_scores(folder: Path) -> list[Scores]:
    """Return a run's scores on every further test set, by the test set's name."""
    found = [Scores.parse(path.read_bytes(), path) for path in folder.glob(Scores.FILE_NAME.format("*"))]
    return sorted(found, key=lambda scores: (scores.data, scores.fingerprint))
