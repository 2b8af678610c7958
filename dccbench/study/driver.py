"""Train a suite on this machine: a search's trials, and then the final runs."""

import logging
from dataclasses import dataclass
from functools import partial

import timm
import torch

from dccbench.errors import InputError
from dccbench.records.folder import is_finished, prepare
from dccbench.runtime import processes
from dccbench.runtime.hardware import choose_device, choose_precision
from dccbench.runtime.ranks import Ranks, join_ranks, rank_count
from dccbench.runtime.signals import StopSignals
from dccbench.runtime.state import isolated_torch_state
from dccbench.spec import options as defaults
from dccbench.spec.request import Request
from dccbench.spec.suite import Suite
from dccbench.study.checks.trial import checked_in_job
from dccbench.study.plan import Plan, plan
from dccbench.study.pool import train_apart
from dccbench.study.stages import Stages
from dccbench.training.launch import launch
from dccbench.training.progress import Show, showing_progress
from dccbench.training.task import Outcome, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    stages: Stages
    # Of each run that was reached, by name.
    outcomes: dict[str, Outcome]
    signal: int
    # False if there was no signal, or if it came too late to keep any run from ending.
    is_cut_short: bool

    @property
    def causes(self) -> dict[str, str]:
        failed = {
            name: each.detail for name, each in self.outcomes.items() if each.kind in ("failed", "busy")
        }
        return failed | self.stages.dead_ends()


def train_here(request: Request, suite: Suite) -> Trained:
    options = request.options(suite, choose_device(request.device))
    jobs = _count_jobs(request.jobs, suite)
    # Only a process that trains takes a GPU.
    own_device = "cpu" if jobs else options.device
    with isolated_torch_state(own_device), join_ranks(own_device) as ranks:
        choose_precision(suite.budget.precision, torch.device(options.device) if jobs else ranks.device)
        planned = plan(
            suite, request.folder.absolute(), options, ranks=ranks.count, command=request.command("run")
        )
        for task in planned.stages.tasks.values():
            # Only a SLURM job can wait for the run that makes its weights.
            if task.init_weights and not task.init_weights.is_file() and not is_finished(task.folder):
                raise InputError(
                    f"{task.init_weights} does not exist yet. Finish the run that makes it first."
                )
        if ranks.is_first:
            planned.stages.store()
        with StopSignals().caught() as stop, showing_progress(with_names=jobs > 1) as show:
            return _train_stages(planned, jobs, ranks, stop, show)


def _count_jobs(asked: int | None, suite: Suite) -> int:
    """0 trains in this process."""
    if rank_count() > 1:
        if asked and asked > 1:
            raise InputError("--jobs trains several runs at once, and torchrun one on all ranks. Use one.")
        return 0
    if asked is None and not processes.can_fork() and any(map(_is_the_callers_own, suite.models)):
        return 0
    return defaults.DEFAULT_JOBS if asked is None else asked


def _is_the_callers_own(name: str) -> bool:
    """A new interpreter would not know a model that the calling program has registered with timm."""
    return timm.is_model(name) and not timm.model_entrypoint(name).__module__.startswith(
        ("timm.", "dccbench.")
    )


def _train_stages(planned: Plan, jobs: int, ranks: Ranks, stop: StopSignals, show: Show) -> Trained:
    stages, outcomes = planned.stages, {}

    def train(tasks: list[Task]) -> bool:
        """Return whether they have all ended."""
        for task in tasks:
            if ranks.is_first and not task.folder.exists():
                prepare(task.folder, task.spec)
        if jobs:
            reached = train_apart(tasks, planned.datasets, jobs, stop, show)
        else:
            # No rank goes on, and reads the results, before the first has written them.
            reached = ranks.from_first(_train_in_turn(tasks, planned, ranks, stop, show))
        outcomes.update(reached)
        return len(reached) == len(tasks) and all(each.kind != "stopped" for each in reached.values())

    if stages.trials:
        log.info("Searching, with %d trials.", len(stages.trials))
    if is_whole := train(stages.trials):
        stages.log_choices()
        is_whole = train(ranks.from_first(stages.finals()))
    return Trained(stages, outcomes, ranks.largest([stop.received])[0], not is_whole)


def _train_in_turn(
    tasks: list[Task], planned: Plan, ranks: Ranks, stop: StopSignals, show: Show
) -> dict[str, Outcome]:
    outcomes = {}
    for number, task in enumerate(tasks, start=1):
        if ranks.largest([stop.received])[0]:
            break
        log.info("[%d/%d] %s", number, len(tasks), task.folder.name)
        outcomes[task.folder.name] = launch(
            checked_in_job(task), partial(planned.dataset, task), ranks, stop, show
        )
        log.info("  %s", outcomes[task.folder.name])
    return outcomes
