"""Linear layers through oneDNN, and which CPUs get them."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from dccbench.kernels.linear import use_onednn
from dccbench.runtime import hardware
from tests.kernels.twin import assert_close
from tests.support import TINY, results, succeed


def outcome(layer, x, call=lambda layer, x: layer(x)):
    y = call(layer, x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])


@given(
    shape=st.sampled_from([(3,), (160,), (197,), (2, 197), (5, 7, 7), (16, 8, 8)]),
    widths=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    bias=st.booleans(),
    transposed=st.booleans(),
)
def test_values_and_gradients_are_the_plain_layers(shape, widths, bias, transposed):
    torch.manual_seed(0)
    layer = nn.Linear(*widths, bias=bias)
    plain = copy.deepcopy(layer).double()
    use_onednn(layer)
    x = torch.randn(widths[0], *shape).movedim(0, -1)
    x = (x if transposed else x.contiguous()).requires_grad_()

    ours = outcome(layer, x)
    assert_close(ours, outcome(plain, x.detach().double().requires_grad_()), 1e-5)
    assert ours[0].is_contiguous()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
def test_no_product_is_left_to_mkl_even_when_the_layer_is_recomputed():
    use_onednn(layer := nn.Linear(16, 32))
    with torch.profiler.profile() as profile:
        outcome(
            layer,
            torch.randn(197, 16, requires_grad=True),
            lambda *call: checkpoint(*call, use_reentrant=False),
        )

    called = {event.name for event in profile.events()}
    assert "aten::mkldnn_convolution" in called
    assert not [name for name in called if name.endswith("mm") or "slow_conv" in name]


@pytest.mark.parametrize(
    ("vendor", "vectors", "precision", "expected"),
    [
        ("AuthenticAMD", "AVX512", "fp32", True),
        ("AuthenticAMD", "AVX512", "bf16", False),
        ("AuthenticAMD", "AVX2", "fp32", False),
        ("GenuineIntel", "AVX512", "fp32", False),
    ],
)
def test_only_amd_with_avx512_takes_it(vendor, vectors, precision, expected, monkeypatch):
    monkeypatch.setattr(hardware, "_cpu_fact", lambda key: vendor)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert hardware.uses_onednn_linear(precision, torch.device("cpu")) is expected


def test_a_run_takes_it_records_it_and_ends_at_the_same_loss(tmp_path, monkeypatch):
    flags, calls, conv2d = ("--set", "steps=3", "--set", "image_size=32"), [], torch.nn.functional.conv2d
    monkeypatch.setattr(
        "torch.nn.functional.conv2d", lambda x, w, *rest: calls.append(w.shape[2]) or conv2d(x, w, *rest)
    )
    for chosen in (False, True):
        monkeypatch.setattr(hardware, "uses_onednn_linear", lambda *_, chosen=chosen: chosen)
        succeed("run", TINY, *flags, "--out", tmp_path / str(chosen))
        assert (1 in calls) == chosen

    (plain,), (fast,) = results(tmp_path / "False"), results(tmp_path / "True")
    assert [each["launches"][0]["hardware"]["onednn_linear"] for each in (plain, fast)] == [False, True]
    assert fast["train_loss"] == pytest.approx(plain["train_loss"], rel=1e-5)
