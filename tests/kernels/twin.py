"""Compare a back end with the FFT in float64, which tests/models/test_mixers.py holds to the definition."""

import pytest
import torch

from dccbench.kernels.constant import Constant
from dccbench.kernels.fft import FftFilter

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def operands(batch, grid, channels, gated, device="cpu", dtype=torch.float32, seed=0):
    """x, the weight and the gain, all of order 1."""
    torch.manual_seed(seed)
    x = torch.randn(batch, *grid, channels, device=device).to(dtype)
    weight = torch.randn(grid[0], grid[1] // 2 + 1, channels, 2, device=device)
    gain = torch.randn(batch, channels, 2, device=device).requires_grad_() if gated else None
    return x.requires_grad_(), weight.requires_grad_(), gain


def value_and_gradients(function, inputs, upstream):
    y = function(*inputs)
    return y, *torch.autograd.grad(y, [t for t in inputs if t is not None], upstream.to(y))


def assert_close(ours, expected, tolerance):
    """Every element is within `tolerance` of the largest in its tensor."""
    for own, other in zip(ours, expected, strict=True):
        own, other = own.detach().cpu().double(), other.detach().cpu().double()
        torch.testing.assert_close(own, other, rtol=0, atol=tolerance * other.abs().max().item())


def assert_matches_twin(function, inputs, tolerance):
    upstream = torch.randn_like(inputs[0])
    exact = [None if t is None else t.detach().cpu().double().requires_grad_() for t in inputs]
    ours = value_and_gradients(function, inputs, upstream)
    assert ours[0].dtype == inputs[0].dtype
    assert_close(ours, value_and_gradients(FftFilter(), exact, upstream), tolerance)


def mixer_outcome(mixer, x, call=None):
    y = mixer(x) if call is None else call(x)
    return y, *torch.autograd.grad(y.float().square().sum(), [x, *mixer.parameters()])


def compiled_code(module, x):
    """The graph that torch.compile hands to a compiler, which is not run."""
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return lambda *_: [x]

    torch.compiler.reset()
    torch.compile(module, fullgraph=True, backend=record)(x)
    (code,) = graphs
    return code


def kept_bytes(function, x, module):
    """What a call keeps for the backward pass, apart from the module's own parameters and tables."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = function(x)
    tables = [part.values for part in module.modules() if isinstance(part, Constant)]
    own = {t.untyped_storage().data_ptr() for t in (*module.parameters(), *tables)}
    assert y.requires_grad
    return sum(size for address, size in sizes.items() if address not in own)


def loss_curve(backend, device, steps=8):
    """Train a small DCCNet, at a rate that lets its gate grow enough to matter."""
    from dccbench.models import create_model

    torch.manual_seed(0)
    model = create_model("dccnet_nano", img_size=16, num_classes=4, embed_dim=16, depth=1, backend=backend)
    model, optimiser = model.to(device), torch.optim.AdamW(model.parameters(), 3e-2, eps=1e-6)
    images, labels, losses = torch.randn(4, 3, 16, 16).to(device), torch.arange(4, device=device), []
    for _ in range(steps):
        optimiser.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(images), labels))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2
    return torch.stack(losses).detach()
