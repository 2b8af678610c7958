"""Launch a training step as one CUDA graph."""

import gc
import pickle
import random
import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from dccbench.runtime.memory import MIB

T = TypeVar("T")
# From inputs and targets to the values that the step reports.
Step = Callable[[Tensor, Tensor], Tensor]

# These compile, tune and allocate, none of which can be captured. They are real steps, so nothing is undone.
WARM_UP_STEPS = 3


class CaptureError(Exception):
    """The passes ran as they are, but not as a graph."""


class NoRoomError(CaptureError):
    """A graph would leave too little memory for the rest of the run."""


class GraphedPasses:
    """Stands in for `passes`, which replaces each parameter's `.grad` and returns the loss.

    Once warm, it captures `whole_step` instead, if there is one. A replay writes to the tensors that the
    capture saw, so others may change them only in place.
    """

    def __init__(self, passes: Step, whole_step: Step | None = None) -> None:
        self._passes, self._whole_step = passes, whole_step
        self._stream = torch.cuda.Stream()
        self._batch: list[Tensor] = []
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self._steps = 0
        self._peak_before_steps = 0
        self._obstacle: CaptureError | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    @property
    def holds_whole_step(self) -> bool:
        return self.is_captured and self._whole_step is not None

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if self._obstacle:
            raise self._obstacle
        if not self._batch:
            self._batch = [torch.empty_like(inputs), torch.empty_like(targets)]
            self._peak_before_steps = torch.cuda.max_memory_allocated()
        self._batch[0].copy_(inputs)
        self._batch[1].copy_(targets)
        self._steps += 1
        if self._steps < WARM_UP_STEPS:
            return self._warm_up()
        if self._steps == WARM_UP_STEPS:
            return self._warm_up_and_watch()
        step = self._whole_step or self._passes
        graph, values = self._captured = self._captured or capture(lambda: step(*self._batch), self._stream)
        graph.replay()
        return values.clone()

    def _warm_up(self) -> Tensor:
        return run_on(self._stream, lambda: self._passes(*self._batch))

    def _warm_up_and_watch(self) -> Tensor:
        """A graph cannot wait for the host, and would repeat the host's random numbers without a word."""
        before, resting = _host_random_state(), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()  # the first step's peak is that of cuDNN's trials
        with warnings.catch_warnings(record=True, action="always") as warned:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._warm_up()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        # A graph's memory is closed to all else. Evaluation needs less than a step, and augmentation what it
        # took for the first batch.
        peak = torch.cuda.max_memory_allocated()
        needed, room = peak - resting + max(peak, self._peak_before_steps), _room_bytes()
        if any("called a synchronizing" in str(warning.message) for warning in warned or ()):
            self._obstacle = CaptureError("the model waits for the GPU within a step")
        elif _host_random_state() != before:
            self._obstacle = CaptureError("the model draws random numbers on the host within a step")
        elif needed > room:
            self._obstacle = NoRoomError(f"it would need {needed // MIB:,} MiB of {room // MIB:,}")
        return loss


def run_on(stream: torch.cuda.Stream, call: Callable[[], T]) -> T:
    """Warm up on the stream that will be captured, since cuBLAS keeps a workspace for each stream."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            return call()
    finally:
        torch.cuda.current_stream().wait_stream(stream)


def capture(call: Callable[[], T], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, T]:
    """Return the graph, and the value that each replay writes. Nothing has run yet."""
    gc.collect()  # freeing an earlier run's graph during the capture would spoil it
    graph = torch.cuda.CUDAGraph()
    try:
        # The outer context restores the stream after a failure, which the inner one does not.
        # "thread_local" leaves the loader's pinning thread and NCCL's watchdog free to call CUDA.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            return graph, call()
    except RuntimeError as error:
        # Up to torch 2.11, a spoilt capture leaves the generator refusing every draw. A copy of it does not.
        for generator in torch.cuda.default_generators:
            generator.graphsafe_set_state(generator.clone_state())
        # Ending a spoilt capture raises too, which hides the first cause.
        raise CaptureError from error.__context__ or error


def _room_bytes() -> int:
    """The most that this process can allocate, within its share of a GPU that several runs use."""
    free, total = torch.cuda.mem_get_info()
    return int(min(free + torch.cuda.memory_reserved(), torch.cuda.get_per_process_memory_fraction() * total))


def _host_random_state() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
