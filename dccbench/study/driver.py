"""Train a suite's runs on this machine, one after another."""

import logging
from dataclasses import replace
from functools import partial

from dccbench.errors import InputError
from dccbench.records.folder import is_finished, prepare
from dccbench.runtime.hardware import choose_device, choose_precision
from dccbench.runtime.ranks import Ranks, join_ranks
from dccbench.runtime.signals import StopSignals
from dccbench.runtime.state import apart_from_the_caller
from dccbench.spec.request import Request
from dccbench.spec.suite import Suite
from dccbench.study.plan import Plan, plan
from dccbench.training.launch import launch
from dccbench.training.progress import showing_progress
from dccbench.training.task import Outcome, Task

log = logging.getLogger(__name__)


def train_here(request: Request, suite: Suite) -> dict[str, Outcome]:
    """Return the outcome of each run that was reached, by name."""
    options = request.options(suite, choose_device(request.device))
    with apart_from_the_caller(options.device), join_ranks(options.device) as ranks:
        choose_precision(suite.budget.precision, ranks.device)
        planned = plan(
            suite, request.folder.absolute(), options, ranks=ranks.count, command=request.command("run")
        )
        stages = planned.stages
        for task in stages.tasks.values():
            # Only a SLURM job can wait for the run that makes its weights.
            if task.init_weights and not task.init_weights.is_file() and not is_finished(task.folder):
                raise InputError(
                    f"{task.init_weights} does not exist yet. Finish the run that makes it first."
                )
        if ranks.is_first:
            stages.store()
        outcomes = _train_all(stages.trials, planned, ranks) if stages.trials else {}
        if any(outcome.signal for outcome in outcomes.values()):
            return outcomes
        finals = ranks.from_first(stages.finals())
        return outcomes | (_train_all(finals, planned, ranks) if finals else {})


def _train_all(tasks: list[Task], planned: Plan, ranks: Ranks) -> dict[str, Outcome]:
    for task in tasks:
        if ranks.is_first and not task.folder.exists():
            prepare(task.folder, task.spec)
    outcomes = {}
    with StopSignals().caught() as stop:
        for number, task in enumerate(tasks, start=1):
            name = task.folder.name
            # A signal can also arrive during a run's last step, which is allowed to finish.
            if stopped_by := ranks.largest([stop.received])[0]:
                outcomes[name] = Outcome("stopped", signal=stopped_by)
                break
            log.info("[%d/%d] %s", number, len(tasks), name)
            with showing_progress() as listener:
                outcome = outcomes[name] = launch(task, partial(planned.dataset, task), ranks, stop, listener)
            log.info("  %s%s", "failed: " if outcome.kind == "failed" else "", outcome.detail)
            if outcome.kind == "stopped":
                break
        else:
            outcomes[name] = replace(outcome, signal=ranks.largest([stop.received])[0])
    # No rank returns, and reads the results, before the first has written them.
    return ranks.from_first(outcomes)
