"""CUDA graphs. Without a GPU, stand-ins for CUDA's calls show when a step is captured and when it is not."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from dccbench.errors import InputError
from dccbench.records.folder import WEIGHTS, read_run
from dccbench.runtime.ranks import Ranks
from dccbench.spec.suite import load_suite
from dccbench.training.graph import WARM_UP_STEPS, CaptureError, GraphedPasses
from dccbench.training.setup import starting_model
from dccbench.training.step import Stepper
from tests.support import TINY, refused, results, run_folders, succeed
from tests.training.test_recipes import WITH_RECIPE


@pytest.fixture
def cuda(monkeypatch):
    """A replay repeats what the capture did, on the same tensors, and runs none of the caller's Python."""
    state = SimpleNamespace(capturing=False, captured=[])

    @contextmanager
    def capture(graph, **options):
        state.capturing = True
        try:
            yield
        finally:
            state.capturing = False

    stream = SimpleNamespace(wait_stream=lambda other: None)
    for name, stand_in in {
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": lambda stream: nullcontext(),
        "set_sync_debug_mode": lambda mode: None,
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: [kernel() for kernel in state.captured]),
        "graph": capture,
        "reset_peak_memory_stats": lambda: None,
        "mem_get_info": lambda: (1, 1),
        "get_per_process_memory_fraction": lambda: 1.0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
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


def test_a_model_that_draws_on_the_host_is_not_captured(cuda):
    with pytest.raises(CaptureError, match="draws random numbers on the host"):
        take_steps(cuda, lambda: torch.rand(()))


def stepper_that_cannot_be_captured(cuda, cuda_graph, cause="operation not permitted when capturing"):
    def fail_in_capture(module, inputs):
        if cuda.capturing:
            raise RuntimeError(cause)

    model = torch.nn.Linear(2, 2)
    model.register_forward_pre_hook(fail_in_capture)
    budget, ranks = load_suite(str(TINY)).budget, Ranks(torch.device("cpu"))
    stepper = Stepper(model, budget, "fp32", ranks, micro_batch=2, compiled=False, cuda_graph=cuda_graph)
    return lambda: stepper(torch.eye(2), torch.eye(2), lr=0.1).loss.item()


@pytest.mark.parametrize("cause", ["not permitted", "out of memory"])
def test_a_failed_capture_that_was_asked_for_names_the_flag(cuda, cause):
    step = stepper_that_cannot_be_captured(cuda, True, cause)
    for _ in range(WARM_UP_STEPS):
        step()
    with pytest.raises(InputError, match=f"{cause}.*--no-cuda-graph"):
        step()


def test_a_failed_capture_that_was_only_a_default_loses_no_step(cuda, caplog):
    losses = {}
    for cuda_graph in ("if it works", False):
        torch.manual_seed(0)
        step = stepper_that_cannot_be_captured(cuda, cuda_graph)
        losses[cuda_graph] = [step() for _ in range(WARM_UP_STEPS + 3)]

    assert losses["if it works"] == losses[False]
    assert caplog.text.count("without a CUDA graph") == 1


def test_a_cpu_refuses_the_flag(tmp_path):
    assert "needs a GPU" in refused("run", TINY, "--out", tmp_path, "--device", "cpu", "--cuda-graph")


def gap_between_changes(one, other):
    """Return how far apart two runs' weights ended, as a share of how far the second's moved."""
    ((one,), (other,)) = run_folders(one), run_folders(other)
    start = starting_model(read_run(other).spec).state_dict()
    # Adam scales up the rounding noise in gradients that are zero in theory, as that of a key's bias is.
    names = [name for name, tensor in start.items() if tensor.ndim > 1]
    start, one, other = (
        torch.cat([weights[name].flatten() for name in names])
        for weights in (start, load_file(one / WEIGHTS), load_file(other / WEIGHTS))
    )
    return (one - other).norm() / (other - start).norm()


LARGEST_GAP = 0.1
SHORT = ("run", TINY, "--set", "steps=14", "--set", "drop_path=0.1")


def test_a_stale_batch_is_far_outside_the_gap_and_rounding_is_inside_it(tmp_path, monkeypatch):
    on_a_cpu = (*SHORT, "--device", "cpu")
    succeed(*on_a_cpu, "--out", tmp_path / "plain")
    succeed(*on_a_cpu, "--out", tmp_path / "rounded", "--set", "precision=bf16")
    seen, real = [], Stepper.__call__

    def replay_the_captured_batch(self, inputs, targets, lr):
        seen.append((inputs, targets))
        return real(self, *seen[min(len(seen) - 1, WARM_UP_STEPS)], lr)

    monkeypatch.setattr(Stepper, "__call__", replay_the_captured_batch)
    succeed(*on_a_cpu, "--out", tmp_path / "stale")

    assert gap_between_changes(tmp_path / "rounded", tmp_path / "plain") < LARGEST_GAP
    assert gap_between_changes(tmp_path / "stale", tmp_path / "plain") > 3 * LARGEST_GAP


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["dccnet_nano", "deit_nano"])
@pytest.mark.parametrize(
    ("precision", "compiled"),
    [
        ("fp32", "--no-compile"),
        ("fp16", "--no-compile"),
        ("bf16", "--no-compile"),
        ("bf16", "--compile"),
        ("fp16", "--compile"),
    ],
)
def test_a_graphed_run_follows_the_plain_one(tmp_path, model, precision, compiled):
    common = (*SHORT, "--models", model, "--set", f"precision={precision}", compiled, "--device", "cuda")
    common += WITH_RECIPE
    graphed, plain = (tmp_path / flag for flag in ("--cuda-graph", "--no-cuda-graph"))
    for out in (graphed, plain):
        succeed(*common, "--out", out, out.name)

    assert [results(out)[0]["launches"][0]["cuda_graph"] for out in (graphed, plain)] == [True, False]
    assert gap_between_changes(graphed, plain) < LARGEST_GAP
