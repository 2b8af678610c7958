"""The mixers against their definition, written out as direct sums in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dccbench.kernels.fft import hermitian_edges
from dccbench.models import DynamicCircularConv, GlobalFilter

backends = pytest.mark.parametrize("backend", ["fft", "matmul", "axes"])
GRIDS = [(4, 4), (7, 7), (14, 14), (3, 8), (6, 5), (1, 2), (1, 1)]


def waves(height, width):
    """exp(2πi(um/H + vn/W)), indexed [u, v, m, n]."""
    u, v, m, n = torch.meshgrid(
        *(torch.arange(size, dtype=torch.float64) for size in (height, width // 2 + 1, height, width)),
        indexing="ij",
    )
    return torch.exp(2j * math.pi * (u * m / height + v * n / width))


def direct_sum(mixer, x):
    _, height, width, _ = x.shape
    basis = waves(height, width) / math.sqrt(height * width)
    spectrum = torch.einsum("uvmn,bmnc->buvc", basis.conj(), x + 0j)
    filtered = spectrum * torch.view_as_complex(mixer.complex_weight)
    if isinstance(mixer, DynamicCircularConv):
        squeezed = (spectrum if mixer.squeeze == "spectrum" else x + 0j).mean(dim=(1, 2))
        w1, w2 = torch.view_as_complex(mixer.w1), torch.view_as_complex(mixer.w2)
        alpha = squeezed @ w1 @ w2
        if mixer.excitation == "mlp":
            hidden = squeezed @ w1 + torch.complex(*mixer.w1_bias)
            alpha = torch.complex(hidden.real.relu(), hidden.imag.relu()) @ w2 + torch.complex(*mixer.w2_bias)
        filtered = filtered * (alpha + (mixer.gate == "one_plus_alpha"))[:, None, None]
    counts = torch.tensor([1 if v == 0 or 2 * v == width else 2 for v in range(width // 2 + 1)])
    return torch.einsum("uvmn,buvc->bmnc", basis, filtered * counts[:, None]).real


def randomised(mixer, seed=0):
    """Weights of order 1, so that an absolute tolerance means something."""
    torch.manual_seed(seed)
    for parameter in mixer.parameters():
        torch.nn.init.normal_(parameter)
    return mixer.double()


def tokens(grid, dim=4, batch=2):
    return torch.randn(batch, *grid, dim, dtype=torch.float64, requires_grad=True)


def assert_matches_definition(mixer, x):
    upstream = torch.randn_like(x)
    ours, expected = (
        (y, *torch.autograd.grad(y, [x, *mixer.parameters()], upstream))
        for y in (mixer(x), direct_sum(mixer, x))
    )
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-10)


@backends
@pytest.mark.parametrize("grid", GRIDS)
def test_values_and_gradients_match_the_direct_sum(backend, grid):
    for mixer in (GlobalFilter(4, grid, backend=backend), DynamicCircularConv(4, grid, 2, backend=backend)):
        assert_matches_definition(randomised(mixer), tokens(grid))


@given(
    grid=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    gate=st.sampled_from(["alpha", "one_plus_alpha"]),
    squeeze=st.sampled_from(["spectrum", "spatial"]),
    excitation=st.sampled_from(["linear", "mlp"]),
    backend=st.sampled_from(["fft", "matmul", "axes"]),
    seed=st.integers(0, 1000),
)
def test_every_open_choice_matches_the_direct_sum(grid, gate, squeeze, excitation, backend, seed):
    mixer = DynamicCircularConv(
        6, grid, 3, gate=gate, squeeze=squeeze, excitation=excitation, backend=backend
    )
    assert_matches_definition(randomised(mixer, seed), tokens(grid, dim=6))


def test_the_comparison_catches_a_wrong_inverse():
    mixer = randomised(GlobalFilter(4, (4, 4), backend="matmul"))
    matrices = mixer._filter.backends["matmul"]
    matrices.inverse.values = matrices.transform.values.T
    with pytest.raises(AssertionError):
        assert_matches_definition(mixer, tokens((4, 4)))


@backends
@pytest.mark.parametrize("grid", [(4, 4), (5, 7), (3, 6)])
def test_dcc_is_a_circular_convolution_whose_kernel_depends_on_the_image(backend, grid):
    mixer, x = randomised(DynamicCircularConv(4, grid, 2, backend=backend)), tokens(grid)
    squeezed = torch.fft.rfft2(x, dim=(1, 2), norm="ortho").mean(dim=(1, 2))
    alpha = squeezed @ torch.view_as_complex(mixer.w1) @ torch.view_as_complex(mixer.w2)
    kernels = torch.fft.irfft2(
        alpha[:, None, None] * torch.view_as_complex(mixer.complex_weight), grid, dim=(1, 2)
    )

    convolved = sum(
        kernels[:, m, n, None, None] * x.roll((m, n), dims=(1, 2))
        for m in range(grid[0])
        for n in range(grid[1])
    )
    torch.testing.assert_close(mixer(x), convolved)
    assert not torch.allclose(kernels[0], kernels[1])


@backends
def test_an_all_ones_filter_returns_an_odd_grid_unchanged(backend):
    mixer = GlobalFilter(3, (7, 7), backend=backend)
    mixer.complex_weight.data = torch.tensor([1.0, 0.0]).expand(7, 4, 3, 2)
    x = torch.randn(2, 7, 7, 3)
    torch.testing.assert_close(mixer(x), x)


@pytest.mark.parametrize("width", [6, 7])
def test_irfft2_is_only_given_spectra_of_real_signals(width):
    torch.manual_seed(0)
    spectrum = hermitian_edges(torch.randn(2, 5, width // 2 + 1, 3, dtype=torch.complex128), width)
    signal = torch.fft.irfft2(spectrum, (5, width), dim=(1, 2))
    torch.testing.assert_close(torch.fft.rfft2(signal, dim=(1, 2)), spectrum)


@backends
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_half_precision_stays_close_at_the_real_starting_scale(backend, dtype, tolerance):
    torch.manual_seed(0)
    mixer, x = DynamicCircularConv(256, (14, 14), backend=backend), torch.randn(2, 14, 14, 256)
    with torch.autocast("cpu", dtype):
        under_autocast = mixer(x)
    cast = mixer(x.to(dtype))

    assert cast.dtype == dtype
    for y in (under_autocast, cast.float()):
        assert (y - mixer(x)).norm() < tolerance * mixer(x).norm()


@backends
def test_casting_and_channels_last_leave_the_transform_exact(backend):
    mixer = DynamicCircularConv(4, (6, 5), 2, backend=backend).half().to(memory_format=torch.channels_last)
    x = torch.randn(2, 4, 6, 5, dtype=torch.float64).permute(0, 2, 3, 1)
    y = randomised(mixer)(x)
    torch.testing.assert_close(
        y, direct_sum(mixer.to(memory_format=torch.contiguous_format), x), rtol=1e-10, atol=1e-10
    )


def test_parameters_are_real_pairs_and_the_whole_state():
    shapes = {
        name: tuple(tensor.shape) for name, tensor in DynamicCircularConv(256, (14, 14)).state_dict().items()
    }
    assert shapes == {"complex_weight": (14, 8, 256, 2), "w1": (256, 16, 2), "w2": (16, 256, 2)}


def test_a_grid_with_the_same_number_of_bins_is_refused():
    with pytest.raises(ValueError, match=r"\(B, 14, 14, 2\), not \(1, 14, 15, 2\)"):
        GlobalFilter(2, (14, 14))(torch.zeros(1, 14, 15, 2))


@pytest.mark.parametrize(
    "wrong", [{"gate": "sigmoid"}, {"squeeze": "max"}, {"backend": "cuda"}, {"reduction": 3}]
)
def test_unknown_choices_are_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        DynamicCircularConv(32, (4, 4), **wrong)
