"""DFFormer's filter gives the same values and gradients by its matrix as by the FFT."""

from unittest import mock

import pytest
import torch

from dccbench.kernels.mixed import MixedFilter


def outcome(grid, requested, dtype=torch.float64, wrap=lambda layer: layer):
    torch.manual_seed(0)
    layer = MixedFilter(grid)
    layer.requested = requested
    shapes = (2, 5, *grid), (grid[0], grid[1] // 2 + 1, 3, 2), (2, 5, 3)
    operands = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    y = wrap(layer)(*operands)
    return y, *torch.autograd.grad(y, operands, torch.randn(y.shape, dtype=dtype))


@pytest.mark.parametrize("grid", [(8, 8), (7, 7), (4, 5), (3, 6), (1, 2), (1, 1)], ids=str)
def test_the_matrix_agrees_with_the_fft(grid, monkeypatch):
    expected = outcome(grid, "fft")
    monkeypatch.delattr(torch.fft, "rfft2")

    torch.testing.assert_close(outcome(grid, "auto"), expected, atol=1e-10, rtol=0)


def test_another_grid_with_as_many_tokens_is_refused():
    with pytest.raises(ValueError, match=r"expected a grid of \(4, 6\), not \(6, 4\)"):
        MixedFilter((4, 6))(torch.ones(1, 2, 6, 4), torch.ones(4, 4, 1, 2), torch.ones(1, 2, 1))


def test_the_environment_forces_the_fft(monkeypatch):
    monkeypatch.setenv("DCCBENCH_BACKEND", "fft")
    layer = MixedFilter((4, 4))

    with mock.patch("torch.fft.rfft2", wraps=torch.fft.rfft2) as transform:
        layer(torch.ones(1, 2, 4, 4), torch.ones(4, 3, 1, 2), torch.ones(1, 2, 1))

    transform.assert_called_once()


@pytest.mark.slow
@pytest.mark.parametrize("requested", ["auto", "fft"])
def test_both_passes_stay_in_fp32_when_compiled_under_autocast(requested):
    def under_autocast(layer):
        return torch.autocast("cpu", torch.bfloat16)(
            torch.compile(layer, backend="aot_eager", fullgraph=True)
        )

    torch.testing.assert_close(
        outcome((4, 4), requested, torch.float32, under_autocast), outcome((4, 4), "fft", torch.float32)
    )
