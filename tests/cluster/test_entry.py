"""A job's first moments, on a real SLURM."""

import signal
from functools import partial

import pytest

from dccbench.cluster import scheduler
from dccbench.cluster.submission import Submission, Work
from dccbench.runtime.signals import StopSignals
from dccbench.spec.cluster import load_profile
from tests.support import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM], ids=["USR2", "TERM"])
def test_a_signal_that_comes_while_a_job_loads_reaches_its_handler(tmp_path, number):
    class SignalOnLoading:
        def __reduce__(self):
            return signal.raise_signal, (number,)

    def received(_):
        with StopSignals().caught() as stop:
            print("received", stop.received)

    submission = Submission(load_profile("cpu", ["setup=['echo from setup']"]), "cpu", tmp_path)
    submission.queue([Work(partial(received, SignalOnLoading()), tmp_path)], [])
    wait_until(lambda: not scheduler.active_ids(tmp_path))

    log = next(tmp_path.glob("slurm/*/logs/*_log.out")).read_text()
    assert log.startswith(f"{scheduler.LAUNCH_MARK}\nfrom setup\n")
    assert f"received {number}" in log
