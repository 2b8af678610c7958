"""The output folder's layout: DIR/runs/<run>/ and what is in each."""

import csv
import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records.atomic import write_atomically
from dccbench.records.formats import Epoch, Failure, Planned, Result
from dccbench.records.mixer_copy import keep_copy
from dccbench.spec.run import RunSpec

WEIGHTS = "weights.safetensors"
METRICS = "metrics.csv"
LOCK = "lock"


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    spec: RunSpec
    result: Result | None
    failure: Failure | None

    @property
    def has_lost(self) -> bool:
        """A trial that diverged has given its answer, so no launch tries it again."""
        return self.spec.is_trial and self.failure is not None and self.failure.diverged


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dccbench"  # noqa: PTH111


def run_folder(out: Path, spec: RunSpec) -> Path:
    return out / "runs" / spec.name


def is_finished(folder: Path) -> bool:
    return Result.read(folder) is not None or bool((run := read_run(folder)) and run.has_lost)


def prepare(folder: Path, spec: RunSpec) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    keep_copy(folder, spec.model.user_code)
    Planned(spec=spec).write(folder)


def read_run(folder: Path) -> StoredRun | None:
    if result := Result.read(folder):
        return StoredRun(folder, result.spec, result, None)
    planned = Planned.read(folder)
    return StoredRun(folder, planned.spec, None, Failure.read(folder)) if planned else None


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_output_folder(out: Path) -> None:
    if not out.is_dir():
        raise InputError(f"{out}: no such folder. Give the folder that was passed to --out.")
    if read_run(out) or any(out.glob(f"*-seed*/{Planned.FILE_NAME}")):
        raise InputError(f"{out}: this is inside an output folder. Give the folder that holds runs/.")


def read_runs(out: Path) -> list[StoredRun]:
    check_output_folder(out)
    return [run for folder in sorted(out.glob("runs/*/")) if (run := read_run(folder))]


def write_metrics(folder: Path, epochs: Sequence[Epoch]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(Epoch.model_fields), lineterminator="\n")
    writer.writeheader()
    writer.writerows(epoch.model_dump() for epoch in epochs)
    write_atomically(folder / METRICS, text.getvalue(), durable=False)


def read_metrics(folder: Path) -> list[Epoch]:
    """A run that has not ended an epoch has none."""
    path = folder / METRICS
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [Epoch.model_validate(row) for row in csv.DictReader(file)]
    except (ValueError, csv.Error):
        raise InputError(f"{path}: not the table that the run wrote. Restore it, or delete it.") from None
