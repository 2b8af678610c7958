"""Why a job left the queue, read from the end of its log."""

import pytest

from dccbench.records.jobs import LAUNCH_MARK, QueuedJob, Status, ended_job

REQUEUED = f"""\
{LAUNCH_MARK}
submitit INFO (2026-12-26 10:34:13,089) - Starting with JobEnvironment(job_id=3)
slurmstepd-n1: error: *** JOB 3 ON n1 CANCELLED AT 2026-12-26T10:34:38 DUE TO JOB REQUEUE ***
"""


@pytest.mark.parametrize(
    ("last_words", "reason"),
    [
        ("srun: error: n1: task 0: User defined signal 2\n", "rank 0 on n1: User defined signal 2"),
        ("module: cuda/12 not found\n", "cuda/12 not found"),
        ("", "Check the profile's setup"),
    ],
)
def test_a_launch_that_ends_before_python_is_not_read_as_the_one_before(tmp_path, last_words, reason):
    log = tmp_path / "3_0_log.out"
    log.write_text(REQUEUED)
    assert ended_job(None, None, log).state == "cancelled"

    log.write_text(f"{REQUEUED}{LAUNCH_MARK}\n{last_words}")
    told = ended_job(None, None, log)
    assert (told.state, told.cause) == ("failed", "error")
    assert reason in told.reason


@pytest.mark.parametrize("start", ["slurmstepd: error:", "[2026-04-29T23:36:37.809] error:"])
@pytest.mark.parametrize(
    ("line", "state", "reason"),
    [
        ("JOB 3 ON n1 CANCELLED AT 2026-04-29T23:36:37", "cancelled", "by scancel"),
        ("JOB 3 ON n1 CANCELLED AT 2026-04-29T23:36:37 DUE to SIGNAL Terminated", "cancelled", "by scancel"),
        ("JOB 3 ON n1 CANCELLED AT 2026-04-29T23:36:37 DUE to SIGNAL Killed", "cancelled", "by scancel"),
        ("JOB 3 ON n1 CANCELLED AT 2026-04-29T23:36:37 DUE TO TIME LIMIT", "failed", "the time limit"),
        ("JOB 3 ON n1 CANCELLED AT 2026-04-29T23:36:37 DUE TO PREEMPTION", "failed", "SLURM: preemption"),
        ("STEP 3.0 ON n1 CANCELLED AT 2026-04-29T23:36:37 DUE TO TASK FAILURE", "failed", "last words"),
        ("STEP 3.0 ON n1 CANCELLED AT 2026-04-29T23:36:37 DUE to SIGNAL Killed", "failed", "last words"),
    ],
)
def test_older_and_newer_versions_of_slurm_are_read_alike(tmp_path, start, line, state, reason):
    log = tmp_path / "3_0_log.out"
    log.write_text(f"{LAUNCH_MARK}\nlast words\n{start} *** {line} ***\n")

    told = ended_job(None, None, log)
    assert told.state == state
    assert reason in told.reason


def test_the_queue_outranks_a_log_that_names_only_a_signal(tmp_path):
    log = tmp_path / "3_0_log.out"
    log.write_text("error: *** JOB 3 ON n1 CANCELLED AT 2026-04-29T23:36:37 DUE to SIGNAL Terminated ***\n")

    told = ended_job(None, QueuedJob("NODE_FAIL", "None"), log)
    assert told == Status("failed", "ended_by_slurm", "ended by SLURM: node fail")
