"""Find the weights that a fine-tuning run starts from."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records.folder import WEIGHTS, StoredRun, read_run, read_runs
from dccbench.spec.run import CheckpointSpec, RunSpec


@dataclass(frozen=True)
class Init:
    spec: RunSpec | CheckpointSpec
    weights: Path
    # False for a run that is planned or queued, whose weights do not exist yet.
    ready: bool = True


def find_init(place: Path, suite: str | None, model: str, seed: int) -> Init:
    """`place` is a checkpoint file, a run folder, or an output folder with a run of this model and seed."""
    if place.is_file():
        return Init(_describe_file(place), place)
    run = read_run(place) or _only_match(place, suite, model, seed)
    return Init(run.spec, run.folder / WEIGHTS, ready=run.result is not None)


def check_unchanged(spec: RunSpec, weights: Path) -> None:
    """A run may start days after it was planned."""
    if not weights.is_file():
        raise InputError(f"{weights} does not exist. Finish the run that makes it, then launch again.")
    if isinstance(spec.init, CheckpointSpec) and _describe_file(weights).sha256 != spec.init.sha256:
        raise InputError(f"{weights} has changed since this run was planned. Launch again.")


def _describe_file(path: Path) -> CheckpointSpec:
    with path.open("rb") as file:
        return CheckpointSpec(name=path.name, sha256=hashlib.file_digest(file, "sha256").hexdigest())


def _only_match(out: Path, suite: str | None, model: str, seed: int) -> StoredRun:
    runs = [
        run
        for run in (read_runs(out) if out.exists() else [])
        if (run.spec.model.name, run.spec.seed) == (model, seed)
        and (run.spec.suite == suite if suite else run.spec.init is None)
    ]
    wanted = f"{suite + ' ' if suite else ''}run of {model} with seed {seed}"
    if not runs:
        raise InputError(
            f"{out}: has no {wanted} to start from. "
            "Run or submit that first, or give --init a run folder or a checkpoint file."
        )
    if len(runs) > 1:
        names = ", ".join(run.folder.name for run in runs)
        raise InputError(f"{out}: has more than one {wanted} ({names}). Give --init the one to start from.")
    return runs[0]
