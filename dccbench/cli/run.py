"""`dccbench run`."""

import logging
import shlex
import sys
from typing import TYPE_CHECKING

import typer

from dccbench.cli import options as o
from dccbench.cli.tables import write_and_print
from dccbench.errors import InputError

if TYPE_CHECKING:
    from dccbench.runtime.ranks import Ranks
    from dccbench.study.plan import Plan
    from dccbench.training.task import Outcome

log = logging.getLogger(__name__)


def command_line() -> list[str]:
    from dccbench.records.formats import storable

    return ["dccbench", *map(storable, sys.argv[1:])]


def run(
    suite: o.SuiteName,
    data: o.Data = None,
    out: o.Out = o.DEFAULT_OUT,
    models: o.Models = None,
    seeds: o.Seeds = None,
    settings: o.Settings = None,
    init: o.Init = None,
    device: o.Device = None,
    workers: o.Workers = None,
    threads: o.Threads = None,
    micro_batch: o.MicroBatch = None,
    compiled: o.Compile = None,
    cuda_graph: o.CudaGraph = None,
    checkpoint_minutes: o.CheckpointMinutes = None,
) -> None:
    """Train a suite here and write its tables. Finished runs are skipped, and stopped ones resume."""
    from dccbench.spec.options import DEFAULT_CHECKPOINT_MINUTES, Options
    from dccbench.spec.suite import load_suite

    loaded = load_suite(suite, data=data, models=models, seeds=seeds, settings=settings or ())

    from dccbench.runtime.hardware import choose_device, choose_precision
    from dccbench.runtime.ranks import join_ranks
    from dccbench.study.plan import check_weights_exist, plan

    options = Options(
        device=choose_device(o.device_type(device)),
        workers=workers,
        threads=threads or loaded.cpu_threads,
        micro_batch=micro_batch,
        compile=compiled,
        cuda_graph=cuda_graph,
        checkpoint_minutes=DEFAULT_CHECKPOINT_MINUTES if checkpoint_minutes is None else checkpoint_minutes,
    )
    with join_ranks(options.device) as ranks:
        if not ranks.is_first:
            logging.getLogger("dccbench").setLevel(logging.ERROR)
        choose_precision(loaded.budget.precision, ranks.device)
        planned = plan(loaded, out.absolute(), options, init=init, ranks=ranks.count, command=command_line())
        check_weights_exist(planned.tasks)
        outcomes = _train_all(planned, ranks)
    if not ranks.is_first:
        return
    if outcomes[-1].kind == "stopped":
        log.info("To go on, launch the same command again:\n  %s", shlex.join(command_line()))
        raise typer.Exit(128 + outcomes[-1].signal)
    write_and_print([out], out)
    kinds = [outcome.kind for outcome in outcomes]
    if "failed" in kinds:
        log.info(
            "%d of %d runs failed. `dccbench status %s` gives the causes.",
            kinds.count("failed"),
            len(kinds),
            shlex.quote(str(out)),
        )
        raise typer.Exit(1)
    if "busy" in kinds:
        raise InputError(
            f"another process is training {kinds.count('busy')} of these runs. Wait for it, or stop it."
        )


def _train_all(planned: "Plan", ranks: "Ranks") -> list["Outcome"]:
    from dccbench.cli.progress import training_progress
    from dccbench.records.folder import prepare
    from dccbench.runtime.signals import StopSignals
    from dccbench.training.launch import launch
    from dccbench.training.task import Outcome

    for task in planned.tasks:
        if ranks.is_first and not task.folder.exists():
            prepare(task.folder, task.spec)
    outcomes = []
    with StopSignals().caught() as stop:
        for number, task in enumerate(planned.tasks, start=1):
            log.info("[%d/%d] %s", number, len(planned.tasks), task.folder.name)
            with training_progress(ranks.is_first) as listener:
                outcome = launch(task, lambda: planned.dataset, ranks, stop, listener)
            log.info("  %s%s", "failed: " if outcome.kind == "failed" else "", outcome.detail)
            outcomes.append(outcome)
            # A signal can also arrive during a run's last step, which is allowed to finish.
            (stopped_by,) = ranks.largest([stop.received])
            if outcome.kind == "stopped" or (stopped_by and number < len(planned.tasks)):
                return [*outcomes, Outcome("stopped", signal=stopped_by)]
    return outcomes
