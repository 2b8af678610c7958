"""The per-axis back end. tests/models/test_mixers.py also holds it to the definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dccbench.kernels import axes
from dccbench.kernels.axes import AxesFilter
from dccbench.models import DynamicCircularConv
from tests.kernels.twin import (
    DEVICES,
    assert_close,
    assert_matches_twin,
    kept_bytes,
    loss_curve,
    mixer_outcome,
    operands,
)

gates = pytest.mark.parametrize("gated", [True, False], ids=["dcc", "global_filter"])


@given(
    batch=st.integers(1, 7),
    grid=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    channels=st.integers(1, 5),
    gated=st.booleans(),
    chunk_elements=st.integers(1, 400),
)
def test_any_chunks_give_the_twins_values_and_gradients(batch, grid, channels, gated, chunk_elements):
    inputs = [t if t is None else t.double() for t in operands(batch, grid, channels, gated)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(axes, "CHUNK_ELEMENTS_PER_THREAD", chunk_elements)
        assert_matches_twin(AxesFilter(grid), inputs, 1e-12)


@gates
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)], ids=str
)
def test_a_larger_grid_in_each_precision(gated, device, dtype, tolerance):
    inputs = operands(2, (28, 33), 4, gated, device, dtype)
    assert_matches_twin(AxesFilter((28, 33)).to(device), inputs, tolerance)


def test_a_backward_pass_with_no_conjugate_fails():
    layer = AxesFilter((4, 4))
    layer.along_height.values[1] = layer.along_height.values[0]
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_twin(layer, operands(2, (4, 4), 3, True), 1e-5)


@gates
def test_the_operator_keeps_its_contracts(gated):
    layer = AxesFilter((3, 4))
    matrices = layer.along_width.values.float(), layer.along_height.values.float()
    torch.library.opcheck(
        axes._filter,
        (*operands(2, (3, 4), 4, gated), *matrices, True),
        test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
    )


def test_inference_and_a_second_backward_pass_give_the_same_bits():
    torch.manual_seed(0)
    mixer, x = DynamicCircularConv(64, (8, 8), backend="axes"), torch.randn(70, 8, 8, 64, requires_grad=True)
    y, upstream = mixer(x), torch.randn_like(x)
    first, second = (
        torch.autograd.grad(y, [x, *mixer.parameters()], upstream, retain_graph=True) for _ in range(2)
    )
    assert_close(first, second, 0)
    with torch.inference_mode():
        assert torch.equal(mixer(x), y)


def test_an_empty_batch_has_zero_gradients():
    mixer = DynamicCircularConv(4, (3, 3), 2, backend="axes")
    y, *gradients = mixer_outcome(mixer, torch.zeros(0, 3, 3, 4, requires_grad=True))
    assert y.shape == (0, 3, 3, 4)
    assert not any(gradient.any() for gradient in gradients)


def test_a_second_derivative_is_refused_not_wrong():
    x, weight, gain = operands(1, (3, 3), 2, True)
    y = AxesFilter((3, 3))(x, weight, gain)
    (d_weight,) = torch.autograd.grad(y.sum(), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        d_weight.sum().backward()


def test_the_spectrum_is_kept_in_place_of_the_input():
    mixer, x = DynamicCircularConv(64, (14, 14), backend="axes"), torch.randn(8, 14, 14, 64)
    assert kept_bytes(mixer, x.requires_grad_(), mixer) < 1.2 * x.nbytes


def test_the_loss_curve_is_the_plain_one():
    torch.testing.assert_close(loss_curve("axes", "cpu"), loss_curve("fft", "cpu"), rtol=1e-3, atol=0)
