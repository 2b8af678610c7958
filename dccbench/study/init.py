"""Find the weights that a fine-tuning run starts from."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dccbench.errors import InputError
from dccbench.models.weights.published import fetch_published
from dccbench.records.folder import WEIGHTS, StoredRun, file_sha256, read_run, read_runs
from dccbench.spec.budget import Budget
from dccbench.spec.model import ModelSpec
from dccbench.spec.run import CheckpointSpec, PretrainedSpec, RunSpec
from dccbench.spec.suite import PRETRAINED, Suite

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Init:
    spec: RunSpec | CheckpointSpec | PretrainedSpec
    weights: Path
    # False for a run that is planned or queued, whose weights do not exist yet.
    ready: bool = True


def find_inits(suite: Suite, model: ModelSpec, seeds: Collection[int], out: Path) -> dict[int, Init]:
    """Return a model's starting weights by seed, or none for a suite that trains from scratch.

    A path is a checkpoint file, a run folder, or an output folder with a run of this model and each seed.
    """
    if not suite.init and not suite.init_suite:
        return {}
    if suite.init == PRETRAINED:
        return dict.fromkeys(seeds, _published(model, suite.budget))
    place = Path(suite.init or out)
    if place.is_file():
        return dict.fromkeys(seeds, Init(CheckpointSpec(name=place.name, sha256=file_sha256(place)), place))
    runs = {seed: read_run(place) or _only_match(place, suite.init_suite, model.name, seed) for seed in seeds}
    return {
        seed: Init(run.spec, run.folder / WEIGHTS, ready=run.result is not None) for seed, run in runs.items()
    }


def _published(model: ModelSpec, budget: Budget) -> Init:
    weights = fetch_published(model)
    if (weights.mean, weights.std) != (budget.mean, budget.std):
        log.warning(
            "%s was trained with mean %s and std %s, and this budget has others, which may cost it accuracy.",
            weights.name,
            list(weights.mean),
            list(weights.std),
        )
    return Init(
        PretrainedSpec(source="timm", name=weights.name, sha256=file_sha256(weights.path)), weights.path
    )


def _only_match(out: Path, suite: str | None, model: str, seed: int) -> StoredRun:
    runs = [
        run
        for run in (read_runs(out) if out.exists() else [])
        if (run.spec.model.name, run.spec.seed) == (model, seed)
        and not run.spec.is_trial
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
