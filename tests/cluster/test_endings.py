"""Why a job left the queue, read from the end of its log."""

import pytest

from dccbench.cluster.endings import ended_job
from dccbench.cluster.scheduler import LAUNCH_MARK

REQUEUED = f"""\
{LAUNCH_MARK}
submitit INFO (2026-12-26 10:34:13,089) - Starting with JobEnvironment(job_id=3)
slurmstepd-n1: error: *** JOB 3 ON n1 CANCELLED AT 2026-12-26T10:34:38 DUE TO JOB REQUEUE ***
"""


@pytest.mark.parametrize(
    ("last_words", "reason"),
    [
        ("srun: error: n1: task 0: User defined signal 2\n", "Raise time_minutes"),
        ("module: cuda/12 not found\n", "cuda/12 not found"),
        ("", "Check the profile's setup"),
    ],
)
def test_a_launch_that_ends_before_python_is_not_read_as_the_one_before(tmp_path, last_words, reason):
    log = tmp_path / "3_0_log.out"
    log.write_text(REQUEUED)
    assert ended_job(None, None, [log])[0] == "cancelled"

    log.write_text(f"{REQUEUED}{LAUNCH_MARK}\n{last_words}")
    state, told = ended_job(None, None, [log])
    assert state == "failed"
    assert reason in told
