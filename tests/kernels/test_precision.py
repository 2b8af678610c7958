"""Autocast must not reach the layers' own products, in the backward pass either."""

import pytest
import torch
from torch import func

from dccbench.kernels.choice import choose
from dccbench.models import DynamicCircularConv
from tests.kernels.twin import DEVICES, assert_close, mixer_outcome
from tests.support import needs_program

# fp16 is good to 1e-3 at best, so a single product in it fails this.
FP32_TOLERANCE = 1e-5


def layer_and_tokens(backend, device="cpu"):
    torch.manual_seed(0)
    layer = DynamicCircularConv(8, (4, 5), 2, backend=backend).to(device)
    return layer, torch.randn(3, 4, 5, 8, device=device, requires_grad=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("matmul", torch.float16), ("axes", torch.float16), ("fft", torch.bfloat16)],
    ids=str,
)
def test_gradients_under_autocast_are_fp32s(backend, dtype, compiled, device):
    layer, x = layer_and_tokens(backend, device)
    torch.compiler.reset()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer

    with torch.autocast(device, dtype):
        under_autocast = mixer_outcome(layer, x, call)

    assert_close(under_autocast, mixer_outcome(layer, x), FP32_TOLERANCE)


@pytest.mark.slow
@needs_program("g++")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_the_gpus_default_back_ends_are_right_through_inductor(device):
    """A CPU's Inductor writes C++ in place of Triton, but it lowers and fuses the same graph."""
    torch.manual_seed(0)
    grids = [(4, 5), (2, 17)]
    backends = [choose("auto", torch.device("meta"), torch.bfloat16, grid, False) for grid in grids]
    assert backends == ["matmul", "fft"]
    layers = torch.nn.ModuleList(
        DynamicCircularConv(8, grid, 2, backend=name) for grid, name in zip(grids, backends, strict=True)
    ).to(device)
    x = torch.randn(3, 4, 17, 8, device=device, requires_grad=True)

    def both(x):
        return torch.cat([layers[0](x[:, :, :5]).flatten(1), layers[1](x[:, :2]).flatten(1)], dim=1)

    torch.compiler.reset()
    compiled = torch.autocast(device, torch.bfloat16)(torch.compile(both, fullgraph=True))
    assert_close(mixer_outcome(layers, x, compiled), mixer_outcome(layers, x, both), 3e-2)


def test_torch_func_and_second_derivatives_work_under_autocast():
    layer, x = layer_and_tokens("matmul")

    def loss(image):
        return layer(image[None]).square().sum()

    def derivatives():
        return (
            func.vmap(func.grad(loss))(x),
            func.grad(lambda images: func.vmap(loss)(images).sum())(x),
            func.jvp(layer, (x,), (x.flip(0),))[1],
            func.hessian(loss)(x[0]),
            torch.autograd.grad(loss(x[0]), x, create_graph=True)[0],
        )

    with torch.autocast("cpu", torch.float16):
        under_autocast = derivatives()
    expected = derivatives()

    assert_close(under_autocast, expected, FP32_TOLERANCE)
    second = (
        torch.autograd.grad(first[-1].sum(), [x, *layer.parameters()]) for first in (under_autocast, expected)
    )
    assert_close(*second, FP32_TOLERANCE)
