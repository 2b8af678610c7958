"""Turn a suite into tasks, finding every mistake that can be found before training."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from dccbench.cost.count import add_up, count_parts
from dccbench.data.dataset import Dataset, open_dataset, warn_of_flaws
from dccbench.data.draws import rank_positions
from dccbench.errors import InputError
from dccbench.models.registry import resolve_model
from dccbench.models.weights import load_checkpoint
from dccbench.records.folder import run_folder
from dccbench.records.formats import Cost, Result, storable
from dccbench.records.provenance import current_code
from dccbench.spec.model import ModelSpec
from dccbench.spec.options import Options
from dccbench.spec.presets import is_path
from dccbench.spec.run import DataSpec, RunSpec
from dccbench.spec.suite import Suite
from dccbench.study.init import Init, find_inits
from dccbench.study.stages import Stages
from dccbench.training.setup import starting_model
from dccbench.training.task import Task

MAX_RUNS = 1000


@dataclass(frozen=True)
class Plan:
    stages: Stages
    # By fingerprint. A search's trials have one of their own.
    datasets: dict[str, Dataset]

    def dataset(self, task: Task) -> Dataset:
        return self.datasets[task.spec.data.fingerprint]


def plan(suite: Suite, out: Path, options: Options, *, ranks: int, command: Sequence[str]) -> Plan:
    """Nothing is written. Tasks go seed by seed, so that the first results already compare all models."""
    if not suite.data:
        raise InputError(f"{suite.path}: names no data. Give --data PATH.")
    if (count := len(suite.models) * len(suite.seeds)) > MAX_RUNS:
        raise InputError(f"{suite.path}: {count} runs is over the limit of {MAX_RUNS}. Use fewer seeds.")
    if suite.budget.batch_size < 2 * ranks and ranks > 1:
        raise InputError(f"{suite.path}: {ranks} ranks need a batch_size of {2 * ranks} or more. Raise it.")
    if options.cuda_graph and options.device != "cuda":
        raise InputError("--cuda-graph needs a GPU, and these runs are on a CPU. Leave it out.")
    models = _resolve_models(suite)
    inits = {model.name: find_inits(suite, model, out) for model in models.values()}
    dataset = open_dataset(suite.data)
    _check_budget_fits(suite, dataset.spec)
    warn_of_flaws(dataset)

    tasks, code = [], current_code()
    costs: dict[str, Cost] = {}
    for seed in suite.seeds:
        for reference, model in models.items():
            start = inits[model.name].get(seed)
            spec = RunSpec(
                suite=suite.name,
                model=model,
                seed=seed,
                budget=suite.budget,
                data=dataset.spec,
                init=start.spec if start else None,
            )
            _check_same_network(spec)
            folder = run_folder(out, spec)
            if model.name not in costs:
                with _naming_its_file(reference):
                    costs[model.name] = _recorded_cost(folder) or _try_model(spec, start)
                    _check_lone_image(spec, options.micro_batch, ranks)
            tasks.append(
                Task(
                    spec=spec,
                    cost=costs[model.name],
                    folder=folder,
                    data=suite.data,
                    init_weights=start.weights if start else None,
                    options=options,
                    command=tuple(map(storable, command)),
                    code=code,
                )
            )
    return Plan(Stages(out, {task.folder.name: task for task in tasks}), {dataset.spec.fingerprint: dataset})


def _resolve_models(suite: Suite) -> dict[str, ModelSpec]:
    """Return each model by the name or path that it was given as."""
    models: dict[str, ModelSpec] = {}
    for reference in suite.models:
        try:
            model = resolve_model(reference, suite.budget.image_size)
        except InputError as error:
            raise error if is_path(reference) else InputError(f"{suite.models_origin}: {error}") from None
        if model.name in (other.name for other in models.values()):
            raise InputError(f"{suite.models_origin}: two models are named {model.name!r}. Rename one file.")
        models[reference] = model
    return models


@contextmanager
def _naming_its_file(reference: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{reference}: {error}") if is_path(reference) else error from None


def _check_budget_fits(suite: Suite, data: DataSpec) -> None:
    budget, images = suite.budget, data.train_images
    if budget.batch_size > images:
        raise InputError(
            f"{suite.path}: batch_size is {budget.batch_size}, but {data.name} has {images} training images. "
            f"Use --set batch_size={images} or less."
        )
    if (warmup := budget.total_warmup_steps(images)) > (steps := budget.total_steps(images)):
        key = "warmup_steps" if budget.warmup_steps else "warmup_epochs"
        raise InputError(f"{suite.path}: {key} gives {warmup} steps, more than the run's {steps}. Lower it.")


def _check_same_network(spec: RunSpec) -> None:
    """Weights alone cannot show this: the gate and the residuals change no tensor's shape."""
    if not isinstance(spec.init, RunSpec):
        return
    source, own = (model.identity() | {"name": ""} for model in (spec.init.model, spec.model))
    if source != own:
        raise InputError(
            f"{spec.init.name} is another network than {spec.model.name} at {spec.budget.image_size} px. "
            "Give --init a run of the same one."
        )


def _check_lone_image(spec: RunSpec, micro_batch: int | None, ranks: int) -> None:
    """Batch norm over a 1×1 map has no statistics when a forward pass holds one image."""
    shares = [len(rank_positions(spec.budget.batch_size, rank, ranks)) for rank in range(ranks)]
    if all(share // math.ceil(share / (micro_batch or share)) > 1 for share in shares):
        return
    size = spec.budget.image_size
    try:
        starting_model(spec).train()(torch.zeros(1, 3, size, size))
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        fix = "Raise batch_size" if min(shares) == 1 else "Use --micro-batch 3 or more"
        raise InputError(
            f"{spec.model.name} has batch norm that cannot train on one image at a time. {fix}."
        ) from None


def _recorded_cost(folder: Path) -> Cost | None:
    result = Result.read(folder)
    return Cost.model_validate(result, from_attributes=True) if result else None


def _try_model(spec: RunSpec, start: Init | None) -> Cost:
    """Counting runs the model on an image, which also shows that it works at this size."""
    model = starting_model(spec)
    if names := [name for name, parameter in model.named_parameters() if parameter.is_complex()]:
        raise InputError(f"{names[0]} is complex, which fused AdamW cannot train. Store it as real pairs.")
    if start and start.ready:
        load_checkpoint(model, spec.model, start.weights)
    return add_up(count_parts(model, spec.model.name, spec.budget.image_size))
