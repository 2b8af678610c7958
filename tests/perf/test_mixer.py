"""The mixer beside the plain layer, and the back ends beside each other. A GPU is used if there is one."""

import itertools
import statistics
from functools import partial

import pytest
import torch

from dccbench.kernels import fused
from dccbench.kernels.choice import device_key
from dccbench.models import DynamicCircularConv, GlobalFilter
from dccbench.models.mixers.field import Attention, DynamicFilter
from dccbench.runtime.hardware import autocast
from tests.kernels.twin import assert_close, kept_bytes, mixer_outcome
from tests.perf.plain import PlainFilter
from tests.perf.race import DEVICE, ON_GPU, PRECISION, race, report

WIDTH = 256
BATCH = 512 if ON_GPU else 64
MATRIX_DTYPE = torch.bfloat16 if PRECISION == "bf16" else torch.float32
LAYERS = {"dcc": (DynamicCircularConv, 16), "global_filter": (GlobalFilter, None)}


def tokens(batch, side):
    """In fp32 whatever the precision, as a block's norm hands them over under autocast."""
    return torch.randn(batch, side, side, WIDTH, device=DEVICE, requires_grad=True)


def backends(side):
    usable = {
        "triton": not fused.obstacle(DEVICE, MATRIX_DTYPE, (side, side)),
        "matmul": side <= 28,
        "axes": True,
        "fft": True,
    }
    return [name for name in usable if usable[name]]


def mixers(layer, side):
    """The plain layer, then each back end with the same weights."""
    (make, reduction), grid = LAYERS[layer], (side, side)
    found = {"plain": PlainFilter(WIDTH, grid, reduction).to(DEVICE)}
    for backend in backends(side):
        found[backend] = make(WIDTH, grid, backend=backend).to(DEVICE)
        found[backend].load_state_dict(found["plain"].state_dict())
    return found


def forward(mixer, x):
    with torch.no_grad(), autocast(PRECISION, DEVICE):
        return mixer(x)


def forward_and_backward(mixer, x):
    with autocast(PRECISION, DEVICE):
        y = mixer(x)
    torch.autograd.grad(y, [x, *mixer.parameters()], y.detach())


@pytest.mark.parametrize("side", [8, 14])
@pytest.mark.parametrize("layer", LAYERS)
def test_forward_and_backward(benchmark, layer, side):
    x, found = tokens(BATCH, side), mixers(layer, side)
    few = x.detach()[:2].requires_grad_()
    # The plain layer's edge columns are not Hermitian, and cuFFT does not say what it makes of those.
    for name in backends(side) if ON_GPU else found:
        assert_close(mixer_outcome(found[name], few), mixer_outcome(found["fft"], few), 1e-3)
    cases = {name: partial(forward_and_backward, mixer, x) for name, mixer in found.items()}
    if ON_GPU:
        # As training runs them. The gate's few small products are otherwise a launch each.
        torch.compiler.reset()
        for name in found.keys() - {"plain", "fft"}:
            cases[f"{name}, compiled"] = partial(forward_and_backward, torch.compile(found[name]), x)
    report(benchmark, f"{layer}, forward and backward, {tuple(x.shape)}", cases, rounds=30)


@pytest.mark.skipif(ON_GPU, reason="a GPU always takes the FFT")
@pytest.mark.parametrize("side", [8, 14])
def test_the_dynamic_filter_by_its_matrix(benchmark, monkeypatch, side):
    monkeypatch.setattr("dccbench.kernels.mixed.MATMUL_LONGEST_SIDE", side)
    x, cases = torch.randn(BATCH, side, side, 64, requires_grad=True), {}
    for name, requested in {"fft": "fft", "matrix": "auto"}.items():
        mixer = DynamicFilter(64, (side, side))
        mixer._filter.requested = requested
        cases[name] = partial(forward_and_backward, mixer, x)
    report(benchmark, f"dynamic filter, forward and backward, {tuple(x.shape)}", cases, rounds=20)


def test_forward_beside_a_copy(benchmark):
    x, found = tokens(BATCH, 14), mixers("dcc", 14)
    cases = {"copy": x.detach().clone} | {name: partial(forward, mixer, x) for name, mixer in found.items()}
    report(benchmark, f"dcc, forward, {tuple(x.shape)}", cases, rounds=30)


def test_memory_kept_for_the_backward_pass():
    x = tokens(BATCH, 14)
    with autocast(PRECISION, DEVICE):
        kept = {name: kept_bytes(mixer, x, mixer) for name, mixer in mixers("dcc", 14).items()}
    print(f"\ndcc, kept for the backward pass, {tuple(x.shape)}")
    for name, size in kept.items():
        print(f"  {name:<8}{size / x.nbytes:6.2f}× the input {size / kept['plain']:6.2f}× plain")
    assert kept["axes"] < kept["plain"]


@pytest.mark.skipif(not ON_GPU, reason="takes minutes on a CPU, where `dccbench scaling` measures it")
def test_forward_beside_attention_at_50176_tokens(benchmark):
    x = tokens(1, 224)
    rivals = {
        "fused attention": Attention(WIDTH, (224, 224)),
        "dcc": DynamicCircularConv(WIDTH, (224, 224)),
    }
    cases = {name: partial(forward, mixer.to(DEVICE), x) for name, mixer in rivals.items()}
    report(benchmark, f"forward, {tuple(x.shape)}", cases, rounds=10)


def test_back_ends_by_grid():
    """Each size holds about as many tokens as a training batch. A GPU compiles them, as training does."""
    fastest = {}
    print("\ndcc, forward and backward, median ms")
    for side in (4, 8, 14, 20, 28, 56, 112, 160, 224):
        x, found = tokens(max(1, BATCH * 14**2 // side**2), side), mixers("dcc", side)
        torch.compiler.reset()
        cases = {
            name: partial(forward_and_backward, torch.compile(found[name], disable=not ON_GPU), x)
            for name in backends(side)
        }
        medians = {name: statistics.median(times) for name, times in race(cases, rounds=5).items()}
        print(f"  side {side:>3}:", ", ".join(f"{name} {1000 * time:.2f}" for name, time in medians.items()))
        fastest[side] = min(medians, key=medians.get)
        with torch.no_grad():
            assert_close([found[fastest[side]](x[:1])], [found["fft"](x[:1])], 1e-3)
    before_fft = itertools.takewhile(lambda side: fastest[side] != "fft", fastest)
    ranges = sorted({fastest[side]: side for side in before_fft}.items(), key=lambda entry: entry[1])
    print(f"Fastest, up to each side: {(device_key(DEVICE), MATRIX_DTYPE)}: {dict(ranges)}")
