"""Train runs here in turn, or in processes of their own. Each is a fork, with torch and the data loaded."""

import faulthandler
import logging
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

import torch

from dccbench.data.dataset import Dataset
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.folder import LOCK, is_finished
from dccbench.records.formats import Failure
from dccbench.runtime import hardware, processes
from dccbench.runtime.processes import Child, CrashError, Tell
from dccbench.runtime.ranks import Ranks
from dccbench.runtime.signals import StopSignals
from dccbench.study.execute import execute, record_failure
from dccbench.training import tensorboard
from dccbench.training.progress import Show
from dccbench.training.task import BUSY, SKIPPED, Outcome, Task

log = logging.getLogger(__name__)


def train_all(
    tasks: Sequence[Task],
    open_data: Callable[[Task], Dataset],
    jobs: int,
    ranks: Ranks,
    stop: StopSignals,
    show: Show,
    *,
    starts_all: bool = False,
) -> dict[str, Outcome]:
    """Return the outcome of each run that was reached, by name. With no `jobs`, `ranks` train them here.

    With `starts_all`, each run takes a step even after a signal, so that a job which is requeued gets on.
    """
    if not jobs:
        outcomes = {}
        for number, task in enumerate(tasks, start=1):
            if not starts_all and ranks.largest([stop.received])[0]:
                break
            log.info("[%d/%d] %s", number, len(tasks), task.folder.name)
            outcomes[task.folder.name] = execute(task, partial(open_data, task), ranks, stop, show)
            log.info("  %s", outcomes[task.folder.name])
        return outcomes
    if stop.received and not starts_all:
        return {}
    at_once = min(jobs, sum(not is_finished(task.folder) for task in tasks))
    readers = {task.spec.data.fingerprint: task for task in tasks}
    # No run reads the source, which would double what a new interpreter is sent.
    datasets = {key: replace(open_data(task), source=None) for key, task in readers.items()}
    pool = _Pool(tasks, datasets, at_once, starts_all)
    is_crowded = at_once > 1 and _warn_if_crowded(tasks[0], at_once)
    if not at_once or (processes.can_fork() and not is_crowded):
        return pool.train(stop, show)
    # OpenMP reads this as it loads. Its idle threads would otherwise spin on cores that other runs need.
    variables = {"OMP_WAIT_POLICY": "PASSIVE"} if is_crowded else {}
    try:
        with closing(processes.start_fresh(pool.train_as_child, show, variables)) as child:
            outcomes, received = child.result(stop=stop)
    except CrashError as error:
        raise InputError(
            f"the process that starts the runs {error}. Launch again, or use --jobs 0."
        ) from None
    stop.add(received)
    return outcomes


def _warn_if_crowded(task: Task, at_once: int) -> bool:
    """The threads are not divided among the runs, since their number changes the order of sums."""
    cores = hardware.own_cores()
    threads = task.options.threads or (1 if task.options.device == "cuda" else cores)
    if is_crowded := threads > 1 and threads * at_once > cores:
        log.warning(
            "%d runs of %d threads share %d core(s). --threads %d would be faster, but round differently.",
            *(at_once, threads, cores, max(1, cores // at_once)),
        )
    return is_crowded


@dataclass(frozen=True)
class _Running:
    task: Task
    child: Child[Outcome]
    # Where the child's Python was, if it crashed.
    stack: IO[bytes]
    held: ExitStack


@dataclass(frozen=True)
class _Pool:
    tasks: Sequence[Task]
    datasets: Mapping[str, Dataset]
    at_once: int
    starts_all: bool

    def train_as_child(self, show: Tell) -> tuple[dict[str, Outcome], int]:
        with StopSignals(is_child=True).caught() as stop:
            return self.train(stop, show), stop.received

    def train(self, stop: StopSignals, show: Show) -> dict[str, Outcome]:
        waiting = list(enumerate(self.tasks, start=1))
        # By place, which decides the GPU.
        running: dict[int, _Running] = {}
        outcomes: dict[str, Outcome] = {}
        errors: list[Exception] = []
        passed_on = 0
        with ExitStack() as everything:
            while True:
                may_start = waiting and not errors and (self.starts_all or not stop.received)
                if not (may_start or running):
                    break
                if may_start and len(running) < max(1, self.at_once):
                    number, task = waiting.pop(0)
                    log.info("[%d/%d] %s", number, len(self.tasks), task.folder.name)
                    if is_finished(task.folder):
                        outcomes[task.folder.name] = self._logged(task, SKIPPED)
                    else:
                        place = min(set(range(len(running) + 1)) - set(running))
                        running[place] = self._start(task, place, show, everything)
                    continue
                # After an error that is no run's own, such as a folder with no locks, the others save first.
                if (wanted := stop.received or (signal.SIGTERM if errors else 0)) != passed_on:
                    for run in running.values():
                        run.child.send_signal(wanted)
                    passed_on = wanted
                processes.wait(run.child for run in running.values())
                for place in [place for place, run in running.items() if run.child.has_ended()]:
                    run = running.pop(place)
                    show(run.task.folder.name, None)
                    try:
                        outcomes[run.task.folder.name] = self._logged(run.task, _outcome(run, stop))
                    except Exception as error:
                        errors.append(error)
                    run.held.close()
        if errors:
            raise errors[0]
        return outcomes

    def _start(self, task: Task, place: int, show: Show, everything: ExitStack) -> _Running:
        tensorboard.preload()
        held = everything.enter_context(ExitStack())
        stack = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        label = task.folder.name if self.at_once > 1 else ""
        child = processes.fork(partial(self._train_one, task, place, stack), show, label)
        return _Running(task, held.enter_context(closing(child)), stack, held)

    def _train_one(self, task: Task, place: int, stack: IO[bytes], show: Tell) -> Outcome:
        faulthandler.enable(stack, all_threads=False)
        options = task.options.model_copy(update={"runs_at_once": self.at_once})
        task = task.model_copy(update={"options": options})
        with StopSignals(is_child=True).caught() as stop:
            on_gpu = options.device == "cuda"
            try:
                ranks = Ranks(hardware.take_a_gpu(place, self.at_once) if on_gpu else torch.device("cpu"))
            except RuntimeError as error:  # CUDA's, as when another process has the GPU
                return record_failure(task, error, replacing=True)
            outcome = execute(task, lambda: self.datasets[task.spec.data.fingerprint], ranks, stop, show)
            # A signal can also arrive during a run's last step, which is allowed to finish.
            return replace(outcome, signal=stop.received)

    def _logged(self, task: Task, outcome: Outcome) -> Outcome:
        log.info("%s %s", f"{task.folder.name}:" if self.at_once > 1 else " ", outcome)
        return outcome


def _outcome(run: _Running, stop: StopSignals) -> Outcome:
    folder = run.task.folder
    try:
        outcome = run.child.result()
    except CrashError as error:
        cause, was_killed = f"its process {error}", error.signal == signal.SIGKILL
    else:
        stop.add(outcome.signal)
        return outcome
    if is_finished(folder):
        return Outcome("finished", f"finished, and then {cause}")
    if lock.is_held(folder / LOCK):
        return BUSY
    if stop.received:  # SLURM kills whatever has not ended in time
        return Outcome("stopped", f"{cause} before it had saved", stop.received)
    if was_killed:
        cause += ", as when the machine runs out of memory"
    run.stack.seek(0)
    stack = run.stack.read().decode(errors="replace").partition("\nExtension modules:")[0]
    Failure(cause=cause, traceback=stack).write(folder)
    return Outcome("failed", cause, cause="error")
