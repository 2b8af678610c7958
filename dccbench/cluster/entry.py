"""A job's first Python, run by its path in the snapshot: entry.py END_TIME WARNING_SECONDS LOG_FOLDER."""

import signal
import sys
import time
from pathlib import Path

# SLURM's manual allows its warning to come this much before the time that was asked for.
EARLY_S = 60


def repeat_a_missed_warning(due: float) -> None:
    """SLURM warns once, and nothing hears it while the setup lines run or a container starts."""
    if (left_s := due - time.time()) < EARLY_S:
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGUSR2))
        signal.setitimer(signal.ITIMER_REAL, max(left_s, 0.001))


if __name__ == "__main__":
    # Held back until `StopSignals` is ready for them.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR2))
    end_time, warning_s = sys.argv.pop(1), sys.argv.pop(1)
    if end_time.isdecimal():  # squeue may not have answered
        repeat_a_missed_warning(int(end_time) - int(warning_s))
    sys.path.insert(0, str(Path(__file__).parents[2]))

    from submitit.core.submission import submitit_main

    submitit_main()
