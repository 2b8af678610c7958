"""What runs inside a SLURM job. torch is imported only once the signal handlers are in place."""

import logging
import signal
import time
from pathlib import Path

import submitit

from dccbench.cluster.scheduler import REQUEUE_SUFFIX
from dccbench.cluster.staging import stage
from dccbench.doctor.launch import assist, diagnose
from dccbench.doctor.request import Request as DoctorRequest
from dccbench.errors import InputError
from dccbench.records.formats import Code
from dccbench.records.provenance import source_sha256
from dccbench.runtime.signals import StopSignals
from dccbench.scaling.request import Request
from dccbench.training.task import Outcome, Task

LOG_EVERY_S = 60

log = logging.getLogger(__name__)


def train(task: Task, stage_to: str) -> None:
    with StopSignals().caught() as stop:
        environment = submitit.JobEnvironment()
        is_first = environment.global_rank == 0
        _log_to_stderr(logging.INFO if is_first else logging.WARNING)
        outcome = _train(task.model_copy(update={"job_id": environment.job_id}), stage_to, stop)
        log.info("%s: %s", task.folder.name, outcome.detail)
        if outcome.kind in ("failed", "busy") and is_first:
            raise SystemExit(1)
        if outcome.kind == "stopped" and is_first:
            hand_back(stop, outcome.signal)


def sweep(request: Request, finished_mark: Path) -> None:
    with StopSignals().caught() as stop:
        from dccbench.report.scaling.findings import write_scaling
        from dccbench.report.scaling.words import point_text
        from dccbench.scaling.launch import launch_sweep

        _log_to_stderr(logging.INFO)
        _check_snapshot(request.code)
        if launch_sweep(request, point_text, write_scaling, lambda: bool(stop.received)).finished:
            finished_mark.touch()
        else:
            hand_back(stop)


def doctor(request: DoctorRequest, folder: Path) -> None:
    _log_to_stderr(logging.INFO)
    if submitit.JobEnvironment().global_rank == 0:
        diagnose(request).write(folder)
    else:
        assist(request)


def tables(out: Path) -> None:
    from dccbench.report.evidence import write_tables

    _log_to_stderr(logging.INFO)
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


def _train(task: Task, stage_to: str, stop: StopSignals) -> Outcome:
    from dccbench.data.dataset import Dataset, open_dataset
    from dccbench.runtime.hardware import choose_device
    from dccbench.runtime.ranks import join_ranks
    from dccbench.study.checks.trial import checked_in_job
    from dccbench.training.launch import launch, record_failure
    from dccbench.training.progress import LogLines

    def open_data() -> Dataset:
        dataset = open_dataset(
            stage(task.data, stage_to, task.spec.data.fingerprint, lambda: bool(stop.received))
        )
        if dataset.spec.fingerprint != task.spec.data.fingerprint:
            raise InputError(f"{task.data} has changed since this run was submitted. Submit again.")
        return dataset

    try:
        _check_snapshot(task.code)
        # SLURM has already chosen the GPUs, and submitit would overwrite its choice.
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        device_type = choose_device(task.options.device)
        task = checked_in_job(task)
    except InputError as error:
        record_failure(task, error)
        raise
    with join_ranks(device_type) as ranks:
        return launch(task, open_data, ranks, stop, LogLines(LOG_EVERY_S))


def _check_snapshot(submitted: Code) -> None:
    if source_sha256() != submitted.source_sha256:
        raise InputError("the job's code is not the snapshot that was submitted. Submit again.")


def _log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("dccbench")
    logger.addHandler(handler)
    logger.setLevel(level)
