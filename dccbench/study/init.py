"""Find the weights that a fine-tuning run starts from."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from dccbench.errors import InputError
from dccbench.models.weights.published import fetch_published, timm_config
from dccbench.models.weights.same_network import run_beside
from dccbench.records.folder import WEIGHTS, StoredRun, file_sha256, read_run, read_runs
from dccbench.spec.model import ModelSpec
from dccbench.spec.run import CheckpointSpec, Normalisation, PretrainedSpec, RunSpec
from dccbench.spec.suite import PRETRAINED, Suite


@dataclass(frozen=True)
class Init:
    spec: RunSpec | CheckpointSpec | PretrainedSpec
    weights: Path
    # What the weights expect, where that takes the place of the budget's.
    normalisation: Normalisation | None
    # False for a run that is planned or queued, whose weights do not exist yet.
    ready: bool = True


def find_inits(suite: Suite, model: ModelSpec, seeds: Collection[int], out: Path) -> dict[int, Init]:
    """Return a model's starting weights by seed, or none for a suite that trains from scratch.

    A path is a checkpoint file, a run folder, or an output folder with a run of this model and each seed.
    """
    if not suite.init and not suite.init_suite:
        return {}
    place = Path(suite.init or out)
    if suite.init == PRETRAINED:
        inits = dict.fromkeys(seeds, _published(model))
    elif place.is_file():
        inits = dict.fromkeys(seeds, _checkpoint(model, place))
    else:
        inits = {
            seed: _earlier_run(read_run(place) or _only_match(place, suite.init_suite, model.name, seed))
            for seed in seeds
        }
    is_set = suite.budget.sets_normalisation or {"mean", "std"} & {*suite.grid, *suite.settings[0]}
    of_budget = Normalisation(mean=suite.budget.mean, std=suite.budget.std)
    return {
        seed: replace(init, normalisation=None) if is_set or init.normalisation == of_budget else init
        for seed, init in inits.items()
    }


def _published(model: ModelSpec) -> Init:
    weights = fetch_published(model)
    spec = PretrainedSpec(source="timm", name=weights.name, sha256=file_sha256(weights.path))
    return Init(spec, weights.path, Normalisation(mean=weights.mean, std=weights.std))


def _checkpoint(model: ModelSpec, file: Path) -> Init:
    """A file does not say how it was trained, so the run beside it or timm does, as for `eval`."""
    normalisation = None
    if run := run_beside(file):
        normalisation = _earlier_run(run).normalisation
    elif config := timm_config(model):
        normalisation = Normalisation(mean=config["mean"], std=config["std"])
    return Init(CheckpointSpec(name=file.name, sha256=file_sha256(file)), file, normalisation)


def _earlier_run(run: StoredRun) -> Init:
    budget = run.spec.input_budget
    normalisation = Normalisation(mean=budget.mean, std=budget.std)
    return Init(run.spec, run.folder / WEIGHTS, normalisation, ready=run.result is not None)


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
