"""Queue a scaling sweep as one job."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dccbench.cluster import job
from dccbench.cluster.scheduler import JobHandle
from dccbench.cluster.status import SWEEP_FINISHED, SweepStatus, newest_sweep_folder, sweep_status
from dccbench.cluster.submission import Submission, Work
from dccbench.records import lock
from dccbench.records.formats import Job
from dccbench.scaling.request import SweepRequest
from dccbench.scaling.store import SWEEP_LOCK
from dccbench.spec.cluster import Profile


@dataclass(frozen=True)
class SubmittedSweep:
    """A dry run has only its script. `is_new` is false if the folder's sweep was in the queue already."""

    out: Path
    job_id: str | None = None
    is_new: bool = False
    script: str | None = None

    def wait(self) -> SweepStatus | None:
        """Log progress until the job has ended, and return its status if the sweep did not finish."""
        if folder := newest_sweep_folder(self.out):
            JobHandle(self.out, [folder]).wait(lambda queue: str(sweep_status(self.out, queue)))
        status = sweep_status(self.out)
        return status if status and status.state != "finished" else None


def submit_sweep(request: SweepRequest, profile: Profile, origin: str, *, dry_run: bool) -> SubmittedSweep:
    # A sweep is one process on one device, and anything more would stand idle.
    one_task = {"nodes": 1, "gpus_per_node": min(profile.gpus_per_node, 1), "cpu_tasks_per_node": 1}
    submission = Submission(profile.model_copy(update=one_task | {"runs_per_job": 1}), origin, request.out)
    device = request.device or profile.device
    request.check_for(device)
    # A login shell's OMP_NUM_THREADS reaches the job, and should not decide what is measured.
    on_node = replace(request, device=device, threads=request.threads or profile.cpus_per_task)
    submission.check(dry_run=dry_run, device=device)
    if dry_run:
        return SubmittedSweep(request.out, script=submission.rehearse(1))
    with submission.sole_submitter() as active:
        earlier = Job.read(folder) if (folder := newest_sweep_folder(request.out)) else None
        if earlier and earlier.job_id in active:
            return SubmittedSweep(request.out, earlier.job_id)
        if earlier:
            lock.expire(request.out / SWEEP_LOCK, earlier.job_id)
        call = partial(job.sweep, on_node, submission.folder / SWEEP_FINISHED)
        (job_id,) = submission.queue([Work(call, [submission.folder])], active)
    return SubmittedSweep(request.out, job_id, is_new=True)
