"""Train a suite on this machine: a search's trials, and then the final runs."""

import logging
from dataclasses import dataclass

import timm
import torch

from dccbench.errors import InputError
from dccbench.records.folder import prepare
from dccbench.records.jobs import Status
from dccbench.runtime import processes
from dccbench.runtime.hardware import choose_device, choose_precision
from dccbench.runtime.ranks import Ranks, join_ranks, rank_count
from dccbench.runtime.signals import StopSignals
from dccbench.runtime.state import isolated_torch_state
from dccbench.spec import options as defaults
from dccbench.spec.request import RunRequest
from dccbench.spec.suite import Suite
from dccbench.study.plan import Plan, plan
from dccbench.study.pool import train_all
from dccbench.study.stages import DEAD_END, Stages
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
    def unfinished(self) -> dict[str, Status]:
        """By run, and by arm where there is no run to name."""
        found = {
            name: Status(each.state, each.cause, each.detail)
            for name, each in self.outcomes.items()
            if each.state != "finished"
        }
        return found | dict.fromkeys(self.stages.dead_ends(), DEAD_END)


def train_here(request: RunRequest, suite: Suite) -> Trained:
    options = request.options(suite, choose_device(request.device))
    jobs = _count_jobs(request.jobs, suite)
    # Only a process that trains takes a GPU, and only once the models' checks have left it.
    own_device = "cpu" if jobs else options.device
    with isolated_torch_state(own_device):
        choose_precision(suite.budget.precision, torch.device(options.device))
        out, command = request.folder.absolute(), request.command("run")
        planned = plan(suite, out, options, ranks=rank_count(), command=command)
        planned.stages.check_weights_exist()
        with join_ranks(own_device) as ranks:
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
        # No rank goes on, and reads the results, before the first has written them.
        reached = ranks.from_first(train_all(tasks, planned.dataset, jobs, ranks, stop, show))
        outcomes.update(reached)
        return len(reached) == len(tasks) and all(each.state != "stopped" for each in reached.values())

    if stages.trials:
        log.info("Searching, with %d trials.", len(stages.trials))
    if is_whole := train(stages.trials):
        stages.log_choices()
        is_whole = train(ranks.from_first(stages.finals()))
    return Trained(stages, outcomes, ranks.largest([stop.received])[0], not is_whole)
