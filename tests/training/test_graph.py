"""CUDA graphs. Without a GPU, stand-ins for CUDA's calls show when a step is captured and when it is not."""

import logging
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from dccbench.errors import InputError
from dccbench.training.graph import WARM_UP_STEPS, GraphedPasses
from tests.support import TINY, refused, results, succeed

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def cuda(monkeypatch):
    """A replay repeats what the capture did, on the same tensors, and runs none of the caller's Python."""
    state = SimpleNamespace(capturing=False, captured=[])

    @contextmanager
    def capture(graph, **options):
        state.capturing = True
        yield
        state.capturing = False

    stream = SimpleNamespace(wait_stream=lambda other: None)
    for name, stand_in in {
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": lambda stream: nullcontext(),
        "set_sync_debug_mode": lambda mode: None,
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: [kernel() for kernel in state.captured]),
        "graph": capture,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(logging.getLogger("dccbench"), "propagate", True)
    state.launch = lambda kernel: state.captured.append(kernel) if state.capturing else kernel()
    return state


def take_steps(cuda, on_host=lambda: None):
    calls = []

    def passes(inputs, targets):
        calls.append(on_host())
        loss = torch.empty(())
        cuda.launch(lambda: loss.copy_(inputs * targets))
        return loss

    graphed = GraphedPasses(passes)
    losses = [graphed(torch.tensor(float(step)), torch.tensor(step + 1.0)) for step in range(8)]
    assert [loss.item() for loss in losses] == [step * (step + 1) for step in range(8)]
    return graphed.is_captured, len(calls)


def test_each_replay_reads_its_own_batch_and_keeps_its_own_loss(cuda):
    assert take_steps(cuda) == (True, WARM_UP_STEPS + 1)


def test_a_model_that_draws_on_the_host_is_not_captured(cuda, caplog):
    assert take_steps(cuda, lambda: torch.rand(())) == (False, 8)
    assert "draws random numbers on the host" in caplog.text


def test_a_failed_capture_names_the_flag(cuda):
    def fail_in_capture():
        if cuda.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.raises(InputError, match="--no-cuda-graph"):
        take_steps(cuda, fail_in_capture)


def test_a_cpu_refuses_the_flag(tmp_path):
    assert "needs a GPU" in refused("run", TINY, "--out", tmp_path, "--device", "cpu", "--cuda-graph")


@needs_gpu
@pytest.mark.parametrize("compiled", ["--compile", "--no-compile"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_graphed_run_follows_the_plain_one(tmp_path, compiled, precision):
    common = ("run", TINY, "--models", "dccnet_nano,deit_nano", "--set", f"precision={precision}", compiled)
    for flag in ("--cuda-graph", "--no-cuda-graph"):
        succeed(*common, "--device", "cuda", "--out", tmp_path / flag, flag)

    pairs = zip(results(tmp_path / "--cuda-graph"), results(tmp_path / "--no-cuda-graph"), strict=True)
    for graphed, plain in pairs:
        assert [result["launches"][0]["cuda_graph"] for result in (graphed, plain)] == [True, False]
        assert graphed["train_loss"] == pytest.approx(plain["train_loss"], rel=1e-2)
