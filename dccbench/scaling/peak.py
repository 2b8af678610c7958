"""The most memory that PyTorch's allocator holds during a call, beyond what it held before."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.autograd import profiler

# Above every level that Kineto has. It would print two lines for each profile.
_KINETO_SILENT = "6"


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but tells the profiler of each allocation and release.
    # The resident set size would not do: it stays high once malloc has kept a freed block.
    os.environ.setdefault("KINETO_LOG_LEVEL", _KINETO_SILENT)
    with profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(accumulate(changes, initial=0)))
