"""Several runs in one job, on a real SLURM."""

import pytest

from dccbench.cluster import scheduler
from tests.cluster.local_slurm import slurm
from tests.cluster.small_jobs import NOT_YET, log_text, wait_for_the_end
from tests.support import FAULTY, TINY, outcome, refused, results, statuses, succeed, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

RUN = (TINY, "--models", FAULTY, "--set", "steps=4", "--set", "batch_size=16")
SUBMIT = ("submit", *RUN, "--seeds", "0,1,2", "--cluster", "cpu", "--slurm", "runs_per_job=3")


def test_one_run_crashes_and_the_others_outlast_a_requeue_and_a_cancellation(tmp_path, monkeypatch):
    out, meeting = tmp_path / "out", tmp_path / "meeting"
    with monkeypatch.context() as patch:
        for name, value in {"FAULT_0": "stall", "FAULT_1": "stall", "FAULT_2": "segfault"}.items():
            patch.setenv(name, value)
        patch.setenv("MEETING", str(meeting))
        succeed(*SUBMIT, "--out", out)

    def wait_for(trainers):
        wait_until(lambda: len(list(meeting.glob("*"))) == trainers, 600)
        wait_until(lambda: [each["state"] for each in statuses(out)] == ["running", "running", "failed"])

    wait_for(2)
    (job_id,) = {status["job_id"] for status in statuses(out)}
    slurm("scancel", "--signal=USR2", job_id)
    wait_for(4)
    assert log_text(out).count("Segmentation fault") == 1

    again = succeed(*SUBMIT, "--slurm", NOT_YET, "--out", out).out
    assert (again.count("in the queue"), again.count("queued as")) == (2, 1)
    assert job_id in scheduler.active_jobs(out)
    succeed("cancel", out)
    wait_for_the_end(out)
    assert [(status["state"], status["step"]) for status in statuses(out)[:2]] == [("cancelled", 2)] * 2

    for folder in (out, tmp_path / "local"):
        succeed("run", *RUN, "--seeds", "0,1,2", "--out", folder)
    assert outcome(out) == outcome(tmp_path / "local")
    assert [launch["first_step"] for launch in results(out)[0]["launches"]] == [0, 1, 2]


def test_runs_of_several_ranks_cannot_share_a_job(tmp_path):
    assert "one rank" in refused(*SUBMIT, "--slurm", "nodes=2", "--out", tmp_path)
