"""Faults on a real SLURM. A run that survives one must end exactly as an unbroken run does."""

import os
import signal
from pathlib import Path

import pytest

from tests.cluster.local_slurm import CPUS, NODES, slurm
from tests.cluster.small_jobs import wait_for_the_end
from tests.support import BRAKED, TINY, outcome, results, statuses, succeed, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

# Streamed through a worker, since workers get SLURM's signals too.
RUN = (
    *(TINY, "--models", BRAKED, "--workers", "1"),
    *("--set", "steps=60", "--set", "batch_size=32", "--set", "crop=random_resized"),
)
# Braked, these outlast the two seconds between progress files. Three launches of them finish no run.
STEPS_A_LAUNCH = 12


class Submitted:
    """Runs that take a few steps in each launch, until `finish`."""

    def __init__(self, folder, *flags):
        self.out, self._brake, self._flags = folder / "out", folder / "brake", flags
        self._brake.touch()
        self.submit()

    def submit(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BRAKE", str(self._brake))
            patch.setenv("STALL_AFTER", str(STEPS_A_LAUNCH))
            succeed(
                "submit",
                *RUN,
                "--cluster",
                "cpu",
                "--slurm",
                "cpus_per_task=1",
                "--out",
                self.out,
                *self._flags,
            )

    def status(self, seed=0):
        return statuses(self.out)[seed]

    def wait_for(self, condition, seed=0):
        def matching_status():
            status = self.status(seed)
            assert status["state"] in ("pending", "running"), status
            return condition(status) and status

        return wait_until(matching_status, 600, every_s=1)

    def wait_for_training(self, seed=0, restarts=0):
        return self.wait_for(lambda status: status["restarts"] >= restarts and status["seconds_left"], seed)

    def wait_for_the_end(self):
        wait_for_the_end(self.out)

    def finish(self):
        self._brake.unlink()
        self.wait_for_the_end()
        return outcome(self.out)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    succeed("run", *RUN, "--seeds", "0,1", "--out", out)
    return outcome(out).items()


def first_steps(result):
    return [launch["first_step"] for launch in result["launches"]]


def rank_processes(job_id):
    """Return {rank: pid} for one of the test cluster's jobs. Loader workers are a rank's children."""
    ranks = {}
    for line in slurm("scontrol", "listpids", job_id, NODES[1]).splitlines()[1:]:
        pid, _, step, _, rank = line.split()
        if step == "0" and rank.isdigit():
            ranks[int(rank)] = int(pid)
    return ranks


def test_requeue_and_the_time_limits_warning_resume_one_task_and_leave_the_other_alone(tmp_path, unbroken):
    runs = Submitted(tmp_path, "--seeds", "0,1")
    runs.wait_for_training(0)
    slurm("scontrol", "requeue", runs.wait_for_training(1)["job_id"])
    runs.wait_for_training(1, restarts=1)
    # The array's last task has the array's own id, so its warning must not requeue the others.
    slurm("scancel", "--signal=USR2", runs.status(1)["job_id"])
    runs.wait_for_training(1, restarts=2)
    assert not (runs.out / "tables").exists()

    assert runs.finish().items() == unbroken
    untouched, requeued = results(runs.out)
    assert first_steps(untouched) == [0]
    assert 0 < first_steps(requeued)[1] < first_steps(requeued)[2]


def test_a_pre_empted_job_resumes_and_a_cancelled_one_waits_to_be_submitted_again(tmp_path, unbroken):
    node = f'sbatch={{nodelist="{NODES[1]}"}}'
    runs = Submitted(tmp_path, "--slurm", "partition=scavenge", "--slurm", node)
    runs.wait_for_training()
    slurm("sbatch", f"--nodelist={NODES[1]}", f"--cpus-per-task={CPUS}", "--output=/dev/null", "--wrap=true")
    slurm("scancel", runs.wait_for_training(restarts=1)["job_id"])
    runs.wait_for_the_end()
    assert runs.status()["state"] == "cancelled"
    saved_at = runs.status()["step"]

    runs.submit()
    assert runs.finish().items() < unbroken
    first, pre_empted, cancelled = first_steps(results(runs.out)[0])
    assert 0 == first < pre_empted < cancelled == saved_at


def test_a_dead_rank_ends_the_job_and_is_named(tmp_path):
    node = f'sbatch={{nodelist="{NODES[1]}"}}'
    runs = Submitted(tmp_path, "--slurm", "cpu_tasks_per_node=2", "--slurm", node)
    os.kill(rank_processes(runs.wait_for_training()["job_id"])[1], signal.SIGKILL)

    # The brake is still on, so only the fault can end the job.
    runs.wait_for_the_end()
    status = runs.status()
    assert (status["state"], status["reason"]) == ("failed", f"rank 1 on {NODES[1]}: Killed")
    assert "Killed" in Path(status["log"]).read_text()
