"""Time several ways to do one job, in turns, so that a busy spell on the machine falls on all of them."""

import statistics
import time

import torch

from dccbench.runtime.hardware import choose_device, choose_precision, describe_hardware
from dccbench.runtime.memory import keep_freed_memory
from dccbench.runtime.ranks import Ranks

DEVICE = torch.device(choose_device(None))
ON_GPU = DEVICE.type == "cuda"
PRECISION = choose_precision("auto", DEVICE)
# A GPU's calls are queued back to back, as in training, so that one wait is spread over many.
SHORTEST_TURN_S = 0.02


def seconds(work, calls=1):
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - started) / calls


def race(cases, rounds, warm_ups=2, drive=None):
    """Return each case's time in each round. `drive` may run the rounds, given a function that runs one."""
    if not ON_GPU:
        keep_freed_memory()
    calls, times = {}, {name: [] for name in cases}
    for name, work in cases.items():
        calls[name] = max(1, int(SHORTEST_TURN_S / min(seconds(work) for _ in range(warm_ups))))

    def one_round():
        for name, work in cases.items():
            times[name].append(seconds(work, calls[name]))

    if drive:
        drive(one_round, rounds=rounds)
    else:
        for _ in range(rounds):
            one_round()
    return times


def report(benchmark, title, cases, rounds, warm_ups=2, precision=PRECISION):
    """Print each case beside the first, which is the baseline. --benchmark-json keeps the same figures."""
    times = race(cases, rounds, warm_ups, benchmark.pedantic)
    hardware, baseline = describe_hardware(Ranks(DEVICE)), next(iter(times.values()))
    machine = ", ".join(filter(None, (hardware.name, hardware.instructions, f"{hardware.threads} threads")))
    print(f"\n{title}: {machine}, {precision}, torch {torch.__version__}")
    for name, own in times.items():
        ratios = sorted(other / time for other, time in zip(baseline, own, strict=True))
        found = {"median_ms": 1000 * statistics.median(own), "speed_up": statistics.median(ratios)}
        benchmark.extra_info[name] = found
        low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
        print(
            f"  {name:<34}{found['median_ms']:11.3f} ms {found['speed_up']:7.2f}×  ({low:.2f} to {high:.2f})"
        )
