"""A job's first moments, on a real SLURM."""

import signal

import pytest

from dccbench.cluster import scheduler
from dccbench.cluster.submit import Submission, snapshot_code
from dccbench.runtime.signals import StopSignals
from dccbench.spec.cluster import load_profile
from tests.cluster.local_slurm import slurm
from tests.support import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM], ids=["USR2", "TERM"])
def test_a_signal_that_comes_while_a_job_loads_reaches_its_handler(tmp_path, number):
    class SignalOnLoading:
        def __reduce__(self):
            return signal.raise_signal, (number,)

    def received(_):
        with StopSignals().caught() as stop:
            return stop.received

    submission = Submission.new(load_profile("cpu", ["setup=['echo from setup']"]), tmp_path)
    snapshot_code(submission.folder / "code")
    job = submission.main_job().submit(received, SignalOnLoading())
    slurm("scontrol", "release", job.job_id)
    wait_until(lambda: not scheduler.active_ids(tmp_path))

    log = job.paths.stdout.read_text()
    assert log.startswith(f"{scheduler.LAUNCH_MARK}\nfrom setup\n")
    assert job.paths.result_pickle.exists(), log
    assert job.result() == number
