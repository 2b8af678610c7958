"""A job's first Python: hold SLURM's signals back until `StopSignals` is ready for them."""

import signal

if __name__ == "__main__":
    # Before any other import, since either signal would end a job that was still loading.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR2))

    from submitit.core.submission import submitit_main

    submitit_main()
