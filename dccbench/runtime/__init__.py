"""The machine and the process: hardware, ranks, signals and memory."""
