"""Turn a suite into tasks, finding every mistake that can be found before training."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from dccbench.data.dataset import Dataset, open_dataset
from dccbench.data.draws import rank_positions
from dccbench.data.validation import open_for_search
from dccbench.errors import InputError
from dccbench.records.folder import run_folder
from dccbench.records.mixer_copy import as_trained
from dccbench.records.privacy import storable
from dccbench.records.provenance import current_code
from dccbench.records.study import Arm, Origin, Rule, Setting, StudyRecord
from dccbench.runtime.processes import CrashError, apart_if_a_users
from dccbench.spec.budget import Budget
from dccbench.spec.files import digest
from dccbench.spec.options import DeviceType, Options
from dccbench.spec.presets import is_path
from dccbench.spec.run import DataSpec, RunSpec, init_id_of
from dccbench.spec.study import Match, Point
from dccbench.spec.suite import Suite
from dccbench.study.checks.trial import NOT_YET_COUNTED, Tried, is_out_of_reach, try_model
from dccbench.study.expand import PlannedArm, expand
from dccbench.study.extend import StoredSuite
from dccbench.study.init import Init, find_inits
from dccbench.study.leaks import check_data
from dccbench.study.match import matched, reference_at
from dccbench.study.reuse import check_same_network, refuse_unlike_runs, with_behaviour
from dccbench.study.stages import Stages
from dccbench.training.resumable import check_optimiser
from dccbench.training.setup import starting_model
from dccbench.training.task import Task

# Not the suite's first seed, so that adding seeds repeats no trial.
TRIAL_SEED = 0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    stages: Stages
    # By fingerprint. A search's trials have one of their own.
    datasets: dict[str, Dataset]

    def dataset(self, task: Task) -> Dataset:
        return self.datasets[task.spec.data.fingerprint]


def plan(
    suite: Suite,
    out: Path,
    options: Options,
    *,
    ranks: int,
    command: Sequence[str],
    assumed: DataSpec | None = None,
) -> Plan:
    """Nothing is written. Final runs go seed by seed, so that the first results already compare all arms.

    With `assumed`, no data is read, and the plan serves only to find the suite's mistakes.
    """
    if not (suite.data or assumed):
        raise InputError(f"{suite.path}: names no data. Give --data PATH.")
    if options.cuda_graph and options.device != "cuda":
        raise InputError("--cuda-graph needs a GPU, and these runs are on a CPU. Leave it out.")
    earlier = [*out.glob("runs/*/"), *_runs_at(suite.init)]
    new = [replace(arm, model=as_trained(arm.model, earlier)) for arm in expand(suite)]
    stored = suite.recorded_arms() if isinstance(suite, StoredSuite) else []
    seeds = {*suite.seeds, TRIAL_SEED} if suite.search else suite.seeds
    inits = {arm.model.name: find_inits(suite, arm.model, seeds, out) for arm in (*stored, *new)}
    every_start = [start for starts in inits.values() for start in starts.values()]
    datasets = [] if assumed else _open_data(suite, every_start)
    data, *trial_data = [assumed] if assumed else [dataset.spec for dataset in datasets]
    if isinstance(suite, StoredSuite):
        suite.check_same_rule(data, {init_id_of(start.spec) for start in every_start} or {None})
    _check_budgets(suite, [*stored, *new], [data, *trial_data], ranks)

    words = tuple(map(storable, command))
    make_task = partial(Task, data=suite.data or "", options=options, command=words, code=current_code())
    tasks: list[Task] = []
    recorded = []
    by_network: dict[str, Tried] = {}
    for arm in (*stored, *matched(suite, new, len(data.classes), options.device)):
        starts = inits[arm.model.name]
        settings, specs = _runs_of(suite, arm, starts, data, *trial_data)
        for start in {start.weights: start for start in starts.values()}.values():
            check_same_network(arm.model, start)
        # Nothing else in a budget changes how a model is built.
        network = digest([arm.model.identity(), arm.budget.image_size, arm.budget.drop_path])
        with arm.naming_its_file():
            if network not in by_network:
                by_network[network] = _try_model(specs[0], starts.get(specs[0].seed), options.device)
            _check_lone_image(specs[0], options.micro_batch, ranks)
        tried = by_network[network]
        unchecked = tried.cost == NOT_YET_COUNTED or is_out_of_reach(arm.model, options.device)
        found: dict[str, Any] = {**vars(tried), "unchecked": unchecked}
        for spec in specs:
            weights = starts[spec.seed].weights if starts else None
            tasks.append(make_task(spec=spec, folder=run_folder(out, spec), init_weights=weights, **found))
        recorded.append(_recorded_arm(arm, tried, settings))
    tasks = with_behaviour(tasks)
    refuse_unlike_runs(tasks, out)
    studies = _records(suite, recorded, tasks, data)
    if suite.grid or suite.search:
        rule = digest(studies[0].rule.identity_however_wide())[:12]
        tasks = [task.model_copy(update={"study": rule}) for task in tasks]
    tasks.sort(key=lambda task: -1 if task.spec.is_trial else suite.seeds.index(task.spec.seed))
    return Plan(
        Stages(out, {task.folder.name: task for task in tasks}, studies),
        {dataset.spec.fingerprint: dataset for dataset in datasets},
    )


def _runs_at(init: str | None) -> list[Path]:
    return [Path(init), *Path(init).glob("runs/*/")] if init and Path(init).is_dir() else []


def _open_data(suite: Suite, starts: list[Init]) -> list[Dataset]:
    """Return the final runs' data, and then the trials' if there is a search."""
    assert suite.data
    trial_data, data = (
        open_for_search(suite.data, suite.search.validation)
        if suite.search
        else (None, open_dataset(suite.data))
    )
    check_data(data, trial_data, starts)
    return [data, trial_data] if trial_data else [data]


def _runs_of(
    suite: Suite, arm: PlannedArm, starts: dict[int, Init], data: DataSpec, trial_data: DataSpec | None = None
) -> tuple[tuple[Setting, ...], list[RunSpec]]:
    """Return every run that the arm could need, whichever setting its search chooses."""
    settings, specs = [], []

    def run(values: Point, seed: int, on: DataSpec) -> str:
        start: dict[str, Any] = (
            {"init": starts[seed].spec, "normalisation": starts[seed].normalisation} if starts else {}
        )
        budget = suite.budget_at(arm.values | values)
        specs.append(RunSpec(suite=suite.name, model=arm.model, seed=seed, budget=budget, data=on, **start))
        return specs[-1].name

    for values in suite.settings:
        runs = {seed: run(values, seed, data) for seed in suite.seeds}
        trial = run(values, TRIAL_SEED, trial_data) if trial_data else None
        settings.append(Setting(values=values, trial=trial, runs=runs))
    return tuple(settings), specs


def _recorded_arm(arm: PlannedArm, tried: Tried, settings: tuple[Setting, ...]) -> Arm:
    return Arm(
        model=arm.model,
        cost=tried.cost,
        match_count=arm.match_count,
        values=arm.values,
        is_custom=is_path(arm.entry.model) or bool(arm.model.user_code),
        entry=arm.entry,
        settings=settings,
    )


def _records(suite: Suite, arms: list[Arm], tasks: list[Task], data: DataSpec) -> tuple[StudyRecord, ...]:
    """Return one study for each pre-training among the runs, since only like starts can be compared."""
    by_init: dict[str | None, set[str]] = defaultdict(set)
    for task in tasks:
        by_init[task.spec.init_id].add(task.folder.name)
    if len(by_init) > 1 and (suite.grid or suite.search or suite.match):
        raise InputError(
            f"{suite.path}: its runs would start from weights that had different budgets, so they could not "
            "be compared. Give --init runs of one budget."
        )
    origin = Origin(
        data=suite.data or "",
        init=suite.init,
        init_suite=suite.init_suite,
        cpu_threads=suite.cpu_threads,
        sets_normalisation=suite.budget.sets_normalisation,
        listed=suite.listed,
        match_entry=suite.match_entry,
    )
    return tuple(
        StudyRecord(
            suite=suite.name,
            description=suite.description,
            rule=suite.record.rule if isinstance(suite, StoredSuite) else _rule(suite, data, init),
            origin=origin,
            questions=suite.questions,
            as_bundled=suite.is_as_bundled,
            arms=tuple(arm.with_only(names) for arm in arms if names.intersection(arm.run_names)),
        )
        for init, names in by_init.items()
    )


def _rule(suite: Suite, data: DataSpec, init: str | None) -> Rule:
    rule = Rule(budget=suite.budget, data=data, init=init, grid=suite.grid, search=suite.search)
    if not suite.match:
        return rule
    reference = reference_at(suite, {})
    match = Match(**{suite.match.quantity: reference.name})
    return rule.model_copy(update={"match": match, "match_network": digest(reference.identity())[:12]})


def _check_budgets(suite: Suite, arms: list[PlannedArm], datasets: list[DataSpec], ranks: int) -> None:
    if ranks > 1 and any(arm.budget.batch_size < 2 * ranks for arm in arms):
        raise InputError(f"{suite.path}: {ranks} ranks need a batch_size of {2 * ranks} or more. Raise it.")
    for arm, data in product(arms, datasets):
        _check_budget_fits(suite, arm.budget, data)
    budgets = (suite.budget_at(arm.values | values) for arm in arms for values in suite.settings)
    for budget in {budget.optimizer: budget for budget in budgets}.values():
        check_optimiser(budget)


def _check_budget_fits(suite: Suite, budget: Budget, data: DataSpec) -> None:
    images = data.train_images
    if budget.batch_size > images:
        raise InputError(
            f"{suite.path}: batch_size is {budget.batch_size}, but {data.name} has {images} training images"
            f"{' for a trial' if data.validation else ''}. Use --set batch_size={images} or less."
        )
    for values in suite.settings:
        budget.at(values, "search").check_fits(images, suite.path)


def _check_lone_image(spec: RunSpec, micro_batch: int | None, ranks: int) -> None:
    """Batch norm over a 1×1 map has no statistics when a forward pass holds one image."""
    shares = [len(rank_positions(spec.budget.batch_size, rank, ranks)) for rank in range(ranks)]
    if all(share // math.ceil(share / (micro_batch or share)) > 1 for share in shares):
        return
    with suppress(CrashError):  # its runs will say so
        if apart_if_a_users(spec.model, partial(_needs_two_images, spec)):
            fix = "Raise batch_size" if min(shares) == 1 else "Use --micro-batch 3 or more"
            raise InputError(
                f"{spec.model.name} has batch norm that cannot train on one image at a time. {fix}."
            )


def _needs_two_images(spec: RunSpec) -> bool:
    """A model that fails on two as well has passed its checks, and only needs a GPU."""
    size, works = spec.budget.image_size, set()
    for images in (1, 2):
        with suppress(Exception), torch.no_grad():
            starting_model(spec).train()(torch.zeros(images, 3, size, size))
            works.add(images)
            break
    return works == {2}


def _try_model(spec: RunSpec, start: Init | None, device: DeviceType) -> Tried:
    """A user's mixer that crashes here should cost its own runs alone. Each of them checks it again."""
    call = partial(try_model, spec, device, start.weights if start and start.ready else None)
    try:
        return apart_if_a_users(spec.model, call)
    except CrashError as error:
        log.warning("The process that checked %s %s. Its runs will try again.", spec.model.name, error)
        return Tried(NOT_YET_COUNTED)
