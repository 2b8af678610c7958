"""With a CPU's bf16 units, each mixer leaves its default for the path that is faster there."""

import pytest
import torch
from torch.nn import functional as F

from dccbench.models import create_model
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.spec.options import Options
from dccbench.spec.suite import load_suite
from dccbench.training.setup import choose


@pytest.mark.parametrize("name", ["deit_nano", "attention_nano"])
@pytest.mark.parametrize(
    ("flags", "precision", "fused_calls"),
    [
        ("avx512_bf16", "auto", 0),
        ("avx512_bf16", "fp32", 4),
        ("avx512_bf16 amx_bf16", "auto", 0),
        ("avx2", "auto", 4),
    ],
)
def test_attention_takes_the_faster_path_and_keeps_its_values(
    name, flags, precision, fused_calls, monkeypatch
):
    torch.manual_seed(0)
    model, images = create_model(name, img_size=8, num_classes=10).double(), torch.randn(2, 3, 8, 8).double()
    expected, calls, fused = model(images), [], F.scaled_dot_product_attention
    monkeypatch.setattr(hardware, "_cpu_fact", lambda key: flags)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k))
    options = Options(device="cpu", micro_batch=2)
    choose(options, load_suite("demo").budget, model, precision, Ranks(torch.device("cpu")))
    torch.testing.assert_close(model(images), expected)
    assert len(calls) == fused_calls


@pytest.mark.parametrize(
    ("flags", "backend", "used"),
    [("amx_bf16", "auto", "axes"), ("amx_bf16", "fft", "fft"), ("avx2", "auto", "matmul")],
)
def test_the_fourier_filter_takes_its_faster_back_end_unless_one_was_named(flags, backend, used, monkeypatch):
    model, cpu = create_model("dccnet_nano", img_size=8, backend=backend), torch.device("cpu")
    monkeypatch.setattr(hardware, "_cpu_fact", lambda key: flags)
    choose(Options(device="cpu", micro_batch=2), load_suite("demo").budget, model, "bf16", Ranks(cpu))
    mixers = [module for module in model.modules() if hasattr(module, "complex_weight")]
    with hardware.autocast("bf16", cpu):
        assert {mixer.backend_for(torch.empty(0)) for mixer in mixers} == {used}
