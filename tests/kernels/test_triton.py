"""The Triton kernels, on a GPU or under TRITON_INTERPRET=1. test_triton_without_gpu.py starts the latter."""

import copy
import multiprocessing
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dccbench.kernels import fused, fused_gate, tiles
from dccbench.kernels.fused import FusedFilter
from dccbench.models import DynamicCircularConv, GlobalFilter
from tests.kernels.twin import (
    assert_close,
    assert_matches_twin,
    compiled_code,
    kept_bytes,
    loss_curve,
    mixer_outcome,
    operands,
)

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu")
OBSTACLE = fused.obstacle(DEVICE, torch.float32, (1, 1))
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}

pytestmark = [
    *([] if INTERPRETED else [pytest.mark.gpu]),
    pytest.mark.skipif(bool(OBSTACLE), reason=f"Triton cannot run outside its interpreter: {OBSTACLE}"),
    pytest.mark.filterwarnings("error:Using plain PyTorch"),
]
gates = pytest.mark.parametrize("gated", [True, False], ids=["dcc", "global_filter"])


@pytest.fixture(autouse=True, scope="module")
def interpreter_with_bf16():
    """The interpreter multiplies bf16's bits as integers, and truncates where a GPU rounds."""
    if not INTERPRETED:
        yield
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(operand):
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        return TensorHandle(torch.tensor(operand.data).view(torch.bfloat16).float().numpy(), tl.float32)

    def rounded(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            InterpreterBuilder, "create_dot", lambda s, a, b, *r: dot(s, widened(a), widened(b), *r)
        )
        patch.setattr(InterpreterBuilder, "cast_impl", rounded)
        yield


@pytest.fixture(autouse=True, scope="module")
def interpreter_that_sets_up_once():
    """A launch readies Triton's language for the interpreter. Each call of a helper would do so again."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if INTERPRETED:
            from triton.runtime.interpreter import InterpretedFunction

            usual = InterpretedFunction.__call__

            def call(self, *arguments, **keywords):
                if self.fn.__module__.startswith("dccbench"):
                    return self.rewrite()(*arguments, **keywords)
                return usual(self, *arguments, **keywords)

            monkeypatch.setattr(InterpretedFunction, "__call__", call)
        yield


def check(batch, grid, channels, gated, dtype=torch.float32, seed=0):
    inputs = operands(batch, grid, channels, gated, DEVICE, dtype, seed)
    assert_matches_twin(FusedFilter(grid).to(DEVICE), inputs, TOLERANCE[dtype])


def small_mixers(make=DynamicCircularConv):
    """The same weights on Triton and on the FFT, and tokens for them."""
    torch.manual_seed(0)
    ours, plain = (make(16, (4, 5), backend=backend).to(DEVICE) for backend in ("triton", "fft"))
    plain.load_state_dict(ours.state_dict())
    return ours, plain, torch.randn(2, 4, 5, 16, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("grid", "gated"),
    [((8, 8), True), ((14, 14), True), ((14, 14), False), ((7, 9), False), ((16, 16), True)],
)
def test_values_and_gradients_match_the_twin(grid, gated, dtype):
    check(1 if INTERPRETED else 3, grid, 8 if INTERPRETED else 64, gated, dtype)


@settings(max_examples=8)
@given(
    grid=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    channels=st.integers(1, 40),
    gated=st.booleans(),
    dtype=st.sampled_from(list(TOLERANCE)),
    seed=st.integers(0, 1000),
)
def test_any_small_shape_matches_the_twin(grid, channels, gated, dtype, seed):
    check(2, grid, channels, gated, dtype, seed)


@settings(max_examples=8)
@given(
    grid=st.tuples(st.integers(1, 3), st.integers(1, 18)),
    hidden=st.integers(1, 18),
    reduction=st.integers(1, 3),
    gate=st.sampled_from(["alpha", "one_plus_alpha"]),
    transposed=st.booleans(),
)
def test_the_gates_kernels_match_the_plain_gate(grid, hidden, reduction, gate, transposed):
    torch.manual_seed(0)
    dim = hidden * reduction
    ours, plain = (
        DynamicCircularConv(dim, grid, reduction, gate=gate, backend=each) for each in ("triton", "fft")
    )
    torch.nn.init.normal_(ours.w1), torch.nn.init.normal_(ours.w2)
    plain.double().load_state_dict(ours.state_dict())
    x, upstream = torch.randn(2, *grid, dim), torch.randn(2, dim, 2)

    def outcome(mixer, x):
        gain = mixer._gain(x.requires_grad_())
        return gain, *torch.autograd.grad(gain, [x, mixer.w1, mixer.w2], upstream.to(gain))

    found = outcome(ours.to(DEVICE), (x.mT.contiguous().mT if transposed else x.clone()).to(DEVICE))
    assert_close(found, outcome(plain, x.double()), 1e-5)


def test_the_gates_operator_keeps_its_contract():
    ours, _, x = small_mixers()
    row = x[:, 0].detach().requires_grad_()
    torch.library.opcheck(
        fused_gate._gate,
        (row, ours._top_row_weights.values, ours.w1, ours.w2),
        test_utils=("test_schema", "test_faketensor"),
    )
    assert "dccbench.fused_gate" in compiled_code(ours, x)


def test_sums_span_groups_of_images_and_blocks_of_channels():
    check(tiles.GROUP + 1, (3, 2), 2, gated=True)
    check(2, (3, 2), tiles.CHANNEL_BLOCK + 1, gated=True)


@pytest.mark.skipif(not INTERPRETED, reason="a GPU runs its own tiles")
def test_hoppers_tiles_match_the_twin(monkeypatch):
    monkeypatch.setattr(fused, "_gpu_major", lambda x: 9)
    check(2, (14, 14), 8, True, torch.bfloat16)


@pytest.mark.skipif(not INTERPRETED, reason="a compiled kernel cannot be patched")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", ["nyquist counted twice", "no conjugate in the backward pass"])
def test_a_wrong_kernel_fails(monkeypatch, fault, dtype):
    import triton.language as tl

    from dccbench.kernels import triton_kernels

    launch = fused._launch_filter
    if fault.startswith("nyquist"):
        monkeypatch.setattr(
            triton_kernels, "_copies", lambda bins, width: tl.where(bins[:, None] % 3 == 0, 1.0, 2.0)
        )
    else:
        monkeypatch.setattr(fused, "_launch_filter", lambda *inputs, conjugate: launch(*inputs, False))
    with pytest.raises(AssertionError, match="not close"):
        check(1, (4, 4), 4, True, dtype)


def test_strided_operands_and_an_empty_batch():
    layer = FusedFilter((4, 5)).to(DEVICE)
    x, weight, gain = operands(2, (4, 5), 3, True, DEVICE)
    assert_matches_twin(layer, [t.mT.contiguous().mT for t in (x, weight, gain)], 1e-5)
    y = layer(x[:0], weight, gain[:0])
    assert y.shape == (0, 4, 5, 3)
    assert not torch.autograd.grad(y.sum(), weight)[0].any()


@gates
def test_the_operators_keep_their_contracts(gated):
    x, weight, gain = operands(2, (3, 4), 4, gated, DEVICE)
    waves = FusedFilter((3, 4)).to(DEVICE).waves.values
    torch.library.opcheck(fused._filter, (x, weight, gain, waves))


@pytest.mark.parametrize("make", [DynamicCircularConv, GlobalFilter])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(make, dtype):
    ours, plain, x = small_mixers(make)
    under_autocast = torch.autocast(DEVICE.type, dtype)(lambda x: ours(x))
    assert_close(mixer_outcome(ours, x, under_autocast), mixer_outcome(plain, x), 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("make", [DynamicCircularConv, GlobalFilter])
def test_compiles_as_one_graph(make):
    ours, plain, x = small_mixers(make)
    assert "dccbench.fused_filter" in compiled_code(ours, x)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager" if INTERPRETED else "inductor")
    assert_close(mixer_outcome(ours, x, compiled), mixer_outcome(plain, x), 1e-4)


def test_only_the_input_and_the_gate_are_kept():
    mixer = DynamicCircularConv(32, (8, 8), backend="triton").to(DEVICE)
    x = torch.randn(2, 8, 8, 32, device=DEVICE, requires_grad=True)
    assert x.nbytes <= kept_bytes(mixer, x, mixer) < 1.1 * x.nbytes


def test_the_loss_curve_is_the_plain_one():
    torch.testing.assert_close(loss_curve("triton", DEVICE), loss_curve("fft", DEVICE), rtol=1e-3, atol=0)


def one_rank_of_two(rank, meeting_place):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", meeting_place.as_uri(), rank=rank, world_size=2)
    ours, plain, x = small_mixers()
    assert ours.backend_for(x) == "triton"
    wrapped = torch.nn.parallel.DistributedDataParallel(ours)
    # DDP notices a parameter that had no gradient only at the second step.
    for _ in range(2):
        wrapped.zero_grad()
        wrapped(x.chunk(2)[rank]).square().mean().backward()
    plain(x).square().mean().backward()
    assert_close(*([parameter.grad for parameter in mixer.parameters()] for mixer in (ours, plain)), 1e-4)
    torch.distributed.barrier()


@pytest.mark.skipif(not INTERPRETED, reason="two ranks on the CPU")
def test_ddp_gives_the_whole_batchs_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Forked, so that no rank imports torch again.
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=one_rank_of_two, args=(rank, tmp_path / "store"), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
    assert [rank.exitcode for rank in ranks] == [0, 0]


@pytest.mark.gpu
@gates
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_papers_shape_matches_the_twin_and_repeats_bit_for_bit(gated, dtype):
    check(70, (14, 14), 256, gated, dtype)
    mixer = (DynamicCircularConv if gated else GlobalFilter)(256, (14, 14), backend="triton").to(DEVICE)
    x = torch.randn(70, 14, 14, 256, device=DEVICE, dtype=dtype, requires_grad=True)
    assert_close(mixer_outcome(mixer, x), mixer_outcome(mixer, x), 0)


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_tokens():
    ours, plain, x = small_mixers()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        mixer_outcome(ours, x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = mixer_outcome(ours, x)
    x.detach().normal_()
    graph.replay()
    assert_close(captured, mixer_outcome(plain, copy.deepcopy(x)), 1e-4)
