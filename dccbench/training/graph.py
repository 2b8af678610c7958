"""Launch a step's forward and backward passes as one CUDA graph."""

import gc
import pickle
import random
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# These compile, tune and allocate, none of which can be captured. They are real steps, so nothing is undone.
WARM_UP_STEPS = 3


class CaptureError(Exception):
    """The passes ran as they are, but not as a graph."""


class GraphedPasses:
    """Stands in for `passes`, which replaces each parameter's `.grad` and returns the loss.

    A replay writes to the `.grad` tensors that the capture left, so others may change them only in place.
    """

    def __init__(self, passes: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._passes = passes
        self._stream = torch.cuda.Stream()
        self._batch: list[Tensor] = []
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self._steps = 0
        self._need_for_host: str | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if self._need_for_host:
            raise CaptureError(f"the model {self._need_for_host} within a step")
        self._batch = self._batch or [torch.empty_like(inputs), torch.empty_like(targets)]
        self._batch[0].copy_(inputs)
        self._batch[1].copy_(targets)
        self._steps += 1
        if self._steps < WARM_UP_STEPS:
            return self._warm_up()
        if self._steps == WARM_UP_STEPS:
            return self._warm_up_and_watch_the_host()
        graph, loss = self._captured = self._captured or self._capture()
        graph.replay()
        return loss.clone()

    def _warm_up(self) -> Tensor:
        """Run on the stream that will be captured, since cuBLAS keeps a workspace for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._passes(*self._batch)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _warm_up_and_watch_the_host(self) -> Tensor:
        """A graph cannot wait for the host, and would repeat the host's random numbers without a word."""
        before = _host_random_state()
        with warnings.catch_warnings(record=True, action="always") as warned:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._warm_up()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = any("called a synchronizing" in str(warning.message) for warning in warned or ())
        if waits or _host_random_state() != before:
            self._need_for_host = "waits for the GPU" if waits else "draws random numbers on the host"
        return loss

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        gc.collect()  # freeing an earlier run's graph during the capture would spoil it
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the stream after a failure, which the inner one does not.
            # "thread_local" leaves the loader's pinning thread and NCCL's watchdog free to call CUDA.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                return graph, self._passes(*self._batch)
        except RuntimeError as error:
            # Ending a spoilt capture raises too, which hides the first cause.
            raise CaptureError from error.__context__ or error


def _host_random_state() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
