"""Queue a scaling sweep as one job."""

from dataclasses import dataclass, replace

from submitit.core.utils import FailedJobError, FailedSubmissionError

from dccbench.cluster import job, scheduler
from dccbench.cluster.scheduler import SLURM_FOLDER
from dccbench.cluster.script import check_path, submitting_environment
from dccbench.cluster.submit import Submission, snapshot_code
from dccbench.cluster.sweep_status import FINISHED, newest_sweep_job
from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.folder import LOCK
from dccbench.records.formats import Job
from dccbench.scaling.request import Request
from dccbench.spec.cluster import Profile


@dataclass(frozen=True)
class SweepSubmission:
    request: Request
    submission: Submission

    @classmethod
    def of(cls, request: Request, profile: Profile, origin: str) -> "SweepSubmission":
        if request.device == "cuda" and not profile.gpus_per_node:
            raise InputError(f"{origin}: gpus_per_node is 0, but --device is cuda. Use a profile with GPUs.")
        device = request.device or profile.device
        request.check_for(device)
        check_path(request.out)
        # A sweep is one process on one device, and anything more would stand idle.
        one_task = {"nodes": 1, "gpus_per_node": min(profile.gpus_per_node, 1), "cpu_tasks_per_node": 1}
        # A login shell's OMP_NUM_THREADS reaches the job, and should not decide what is measured.
        on_node = replace(request, device=device, threads=request.threads or profile.cpus_per_task)
        return cls(on_node, Submission.new(profile.model_copy(update=one_task), request.out))

    def check_with_slurm(self, origin: str) -> None:
        self.submission.check_with_slurm(origin, with_tables=False)

    def script(self) -> str:
        return self.submission.main_job().script()

    def queue(self) -> tuple[str, bool]:
        """Return the id of the folder's sweep, and whether it is new. An error leaves nothing queued."""
        out, folder = self.submission.out, self.submission.folder
        (out / SLURM_FOLDER).mkdir(parents=True, exist_ok=True)
        with lock.hold(out / SLURM_FOLDER / LOCK, wait=True), submitting_environment(self.submission.profile):
            scheduler.wait_for_ending_jobs(out)
            if (earlier := newest_sweep_job(out)) and earlier.job_id in scheduler.active_ids(out):
                return earlier.job_id, False
            snapshot_code(folder / "code")
            try:
                job_id = self.submission.main_job().submit(job.sweep, self.request, folder / FINISHED).job_id
            except (FailedJobError, FailedSubmissionError) as error:
                raise InputError(f"sbatch failed: {scheduler.complaint(str(error))}") from None
            try:
                Job(job_id=job_id, log_prefix=str((folder / "logs" / f"{job_id}_").relative_to(out))).write(
                    folder
                )
                scheduler.call("scontrol", "release", job_id)
            except BaseException:
                scheduler.call("scancel", job_id)
                raise
        return job_id, True
