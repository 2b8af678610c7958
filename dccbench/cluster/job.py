"""What runs inside a SLURM job. torch is imported only once the signal handlers are in place."""

import logging
import signal
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import submitit

from dccbench.cluster.scheduler import REQUEUE_SUFFIX
from dccbench.cluster.staging import Staging, stage
from dccbench.doctor.launch import assist, diagnose
from dccbench.errors import InputError
from dccbench.records.folder import is_finished
from dccbench.records.formats import Code, Failure, Job
from dccbench.records.provenance import source_sha256
from dccbench.runtime.signals import StopSignals
from dccbench.scaling.request import SweepRequest
from dccbench.spec.request import DoctorRequest
from dccbench.training.task import Outcome, Task

if TYPE_CHECKING:
    from dccbench.data.dataset import Dataset

LOG_EVERY_S = 60

log = logging.getLogger(__name__)


def train(tasks: Sequence[Task], staging: Staging) -> None:
    """Train one run on all ranks, or several of one rank at once."""
    with StopSignals().caught() as stop:
        environment, is_shared = submitit.JobEnvironment(), len(tasks) > 1
        job_id, is_first = environment.job_id, environment.global_rank == 0
        log_to_stderr(logging.INFO if is_first else logging.WARNING)
        own = due = [task.model_copy(update={"job_id": job_id}) for task in tasks]
        if is_shared:
            # After a requeue, a run that failed is not tried again, and may have been given another job.
            own = [task for task in own if (record := Job.read(task.folder)) and record.job_id == job_id]
            due = [task for task in own if not is_finished(task.folder) and not Failure.read(task.folder)]
        outcomes = _train(due, is_shared, staging, stop) if due else []
        if not is_first:
            return
        if stopped := [outcome for outcome in outcomes if outcome.state == "stopped"]:
            hand_back(stop, stopped[0].signal)
        elif not all(is_finished(task.folder) for task in own):
            raise SystemExit(1)


def sweep(request: SweepRequest, finished_mark: Path) -> None:
    with StopSignals().caught() as stop:
        from dccbench.report.scaling.findings import write_scaling
        from dccbench.report.scaling.words import point_text
        from dccbench.scaling.launch import launch_sweep

        log_to_stderr(logging.INFO)
        _check_snapshot(request.code)
        if launch_sweep(request, point_text, write_scaling, lambda: bool(stop.received)).finished:
            finished_mark.touch()
        else:
            hand_back(stop)


def doctor(request: DoctorRequest, folder: Path) -> None:
    log_to_stderr(logging.INFO)
    if submitit.JobEnvironment().global_rank == 0:
        diagnose(request).write(folder)
    else:
        assist(request)


def tables(out: Path) -> None:
    from dccbench.report.results import write_tables

    log_to_stderr(logging.INFO)
    write_tables([out], out)


def hand_back(stop: StopSignals, agreed: int = 0) -> None:
    """Have the script requeue the job after the time limit's warning, and only then.

    After TERM, SLURM has already decided. Requeuing would revive a cancelled job, and exiting during
    a pre-emption's grace time would end the job for good, so the job waits to be killed.
    `agreed` is the signal that stopped the ranks, which may not have reached this one.
    """
    while signal.SIGTERM in (agreed, stop.received):
        time.sleep(1)
    if signal.SIGUSR2 in (agreed, stop.received):
        environment = submitit.JobEnvironment()
        log.info("The time limit is near: requeuing job %s.", environment.job_id)
        (environment.paths.folder / f"{environment.job_id}{REQUEUE_SUFFIX}").touch()


def _train(tasks: Sequence[Task], is_shared: bool, staging: Staging, stop: StopSignals) -> list[Outcome]:
    from dccbench.runtime.hardware import choose_device
    from dccbench.runtime.ranks import join_ranks
    from dccbench.study.execute import record_failure
    from dccbench.study.pool import train_all
    from dccbench.training.progress import LogLines

    try:
        _check_snapshot(tasks[0].code)
        # SLURM has already chosen the GPUs, and submitit would overwrite its choice.
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        device_type = choose_device(tasks[0].options.device)
        open_data, show = partial(_open_data, staging, stop), LogLines(LOG_EVERY_S, with_names=is_shared)
        with join_ranks("cpu" if is_shared else device_type) as ranks:
            jobs = len(tasks) if is_shared else 0
            return list(train_all(tasks, open_data, jobs, ranks, stop, show, starts_all=True).values())
    except Exception as error:
        for task in tasks:
            record_failure(task, error)
        raise


def _open_data(staging: Staging, stop: StopSignals, task: Task) -> "Dataset":
    from dccbench.data.validation import reopen

    dataset = reopen(stage(task.data, *staging, lambda: bool(stop.received)), task.spec.data)
    if dataset.spec.fingerprint != task.spec.data.fingerprint:
        raise InputError(f"{task.data} has changed since this run was submitted. Submit again.")
    return dataset


def _check_snapshot(submitted: Code) -> None:
    if source_sha256() != submitted.source_sha256:
        raise InputError("the job's code is not the snapshot that was submitted. Submit again.")


def log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("dccbench")
    logger.handlers = [handler]
    logger.setLevel(level)
