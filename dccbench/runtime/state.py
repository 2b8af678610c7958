"""The state that the whole process shares: random generators, threads and PyTorch's defaults."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from dccbench.runtime.ranks import own_gpu
from dccbench.spec.options import DeviceType


def seed_everything(seed: int, moment: int, rank: int) -> None:
    """Seed the global generators that a model may draw from, so that resuming needs no saved state."""
    value = int(np.random.SeedSequence([seed, moment, rank]).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)


@contextmanager
def isolated_torch_state(device: DeviceType = "cpu") -> Iterator[None]:
    """Work under PyTorch's own defaults, then put back whatever the calling program had set."""
    uses_gpu = device == "cuda" or torch.cuda.is_initialized()
    gpus = {torch.cuda.current_device(), own_gpu()} if uses_gpu else set()
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng(sorted(gpus)))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        if uses_gpu:
            # `set_device` would create a context, and so take a GPU that is in exclusive mode.
            undo.enter_context(torch.cuda.device(torch.cuda.current_device()))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        yield
