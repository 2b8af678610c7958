"""Jobs that take the real path through SLURM but load no torch, which is most of a test job's cost.

What they call is defined inside a function, so that it is pickled whole.
"""

import os
import time

from dccbench.cluster import job, scheduler
from dccbench.cluster.submission import Submission, Work
from dccbench.runtime.signals import StopSignals
from dccbench.spec.cluster import load_profile
from tests.support import wait_until

NOT_YET = 'sbatch={begin="now+1hour"}'


def queue(out, call, *settings, with_tables=False):
    submission = Submission(load_profile("cpu", settings), "cpu", out, with_tables=with_tables)
    submission.check(dry_run=False)
    with submission.sole_submitter() as earlier:
        (job_id,) = submission.queue([Work(call, [submission.folder])], earlier)
    return job_id


def wait_for_the_end(out):
    wait_until(lambda: not scheduler.active_jobs(out), 900, every_s=1)


def log_text(out):
    return "".join(path.read_text() for path in sorted(out.glob("slurm/*/logs/*_log.out")))


def needing_launches(count, on_start=lambda launch: None):
    """Return a job that waits for a signal and hands itself back, in all but its last launch."""

    def call():
        launch = int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1
        with StopSignals().caught() as stop:
            print(f"launch {launch} began")
            if launch < count:
                on_start(launch)
                while not stop.received:
                    time.sleep(0.2)
                job.hand_back(stop)

    return call
