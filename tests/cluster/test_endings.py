"""Why a job left the queue, read from the end of its log."""

from dccbench.cluster.status import ended_job

REQUEUED = """\
submitit INFO (2026-12-26 10:34:13,089) - Starting with JobEnvironment(job_id=3)
slurmstepd-n1: error: *** JOB 3 ON n1 CANCELLED AT 2026-12-26T10:34:38 DUE TO JOB REQUEUE ***
"""


def test_a_launch_killed_by_the_warning_before_it_logged_is_not_called_cancelled(tmp_path):
    log = tmp_path / "3_0_log.out"
    log.write_text(REQUEUED)
    assert ended_job(None, None, [log])[0] == "cancelled"

    log.write_text(REQUEUED + "srun: error: n1: task 0: User defined signal 2\n")
    state, reason = ended_job(None, None, [log])
    assert state == "failed"
    assert "Raise time_minutes" in reason
