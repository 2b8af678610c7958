"""Take one run to an outcome: skip it, or lock it, check it, train it and record any failure."""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from dccbench.data.dataset import Dataset
from dccbench.errors import InputError, one_line
from dccbench.records import lock
from dccbench.records.folder import LOCK, is_finished, prepare
from dccbench.records.formats import Failure
from dccbench.records.status import LOST
from dccbench.runtime.ranks import LostRankError, Ranks
from dccbench.runtime.signals import StopSignals
from dccbench.study.checks.trial import checked_in_job
from dccbench.training.checkpoints import remove_checkpoints
from dccbench.training.progress import Show
from dccbench.training.setup import set_up
from dccbench.training.task import BUSY, SKIPPED, DivergedError, Outcome, RunFailedError, Task


def execute(
    task: Task, open_data: Callable[[], Dataset], ranks: Ranks, stop: StopSignals, show: Show
) -> Outcome:
    with _claim(task, ranks) as refusal:
        if refusal:
            return refusal
        try:
            return _train(checked_in_job(task), open_data(), ranks, stop, show)
        except Exception as error:
            failed = record_failure(task, error)
            # The other ranks are waiting in a collective. Only this process's exit releases them.
            if ranks.count > 1 and not isinstance(error, RunFailedError):
                raise
            if isinstance(error, DivergedError) and is_finished(task.folder):
                if ranks.is_first:
                    remove_checkpoints(task.folder)
                return Outcome("finished", LOST, cause="diverged")
            return failed
        finally:
            show(task.folder.name, None)
            gc.collect()  # frees the device's memory and the loader's workers for the next run


def _train(task: Task, dataset: Dataset, ranks: Ranks, stop: StopSignals, show: Show) -> Outcome:
    with set_up(task, dataset, ranks, lambda _, progress: show(task.folder.name, progress)) as training:
        return training.run(stop)


def record_failure(task: Task, error: Exception, *, replacing: bool = False) -> Outcome:
    """The first cause is kept: when one rank fails, the others fail too, for want of it."""
    expected = isinstance(error, RunFailedError | InputError)
    cause = str(error) if expected else one_line(error)
    if replacing or not (task.folder / Failure.FILE_NAME).exists():
        with suppress(OSError):
            Failure(
                cause=cause,
                traceback="" if expected else traceback.format_exc(),
                lost_a_rank=isinstance(error, LostRankError),
                diverged=isinstance(error, DivergedError),
            ).write(task.folder)
    return Outcome("failed", cause, cause="diverged" if isinstance(error, DivergedError) else "error")


@contextmanager
def _claim(task: Task, ranks: Ranks) -> Iterator[Outcome | None]:
    """The first rank holds the run's lock for all. Yield the outcome if there is nothing to train."""
    with ExitStack() as held:
        refusal = None
        if ranks.is_first and not is_finished(task.folder):
            task.folder.mkdir(parents=True, exist_ok=True)
            if not held.enter_context(lock.hold(task.folder / LOCK)):
                refusal = BUSY
        # Asked again, since the lock's last owner may just have finished the run.
        if ranks.is_first and is_finished(task.folder):
            refusal = SKIPPED
        if ranks.is_first and not refusal:
            prepare(task.folder, task.spec)
            Failure.remove(task.folder)
        yield ranks.from_first(refusal)
