"""Which back end serves a call. A GPU is described to the choice, so none is needed."""

import pytest
import torch
from torch.autograd import forward_ad

from dccbench.cost.count import count_parts
from dccbench.errors import InputError
from dccbench.kernels import choice, fused
from dccbench.models import DynamicCircularConv, GlobalFilter, create_model
from tests.kernels.twin import assert_close, compiled_code, mixer_outcome

GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv(choice.BACKEND_VARIABLE, raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def on_gpu(monkeypatch):
    def chosen(capability, requested="auto", dtype=torch.bfloat16, side=14, has_triton=True):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(fused, "_has_triton", lambda: has_triton)
        return choice.choose(requested, GPU, dtype, (side, side), False)

    monkeypatch.setattr(choice, "MEASURED", {})
    return chosen


def backend_on_cpu(grid, dtype=torch.float32, **arguments):
    return GlobalFilter(1, grid, **arguments).backend_for(torch.zeros(1, *grid, 1, dtype=dtype))


def test_a_cpu_chooses_by_grid_and_dtype():
    longest = choice.MEASURED["cpu", torch.float32]["axes"]
    assert backend_on_cpu((14, 14)) == backend_on_cpu((2, longest)) == "axes"
    assert backend_on_cpu((2, longest + 1)) == backend_on_cpu((17, 17), torch.float64) == "fft"
    assert backend_on_cpu((14, 14), torch.float64) == "matmul"
    with torch.autocast("cpu", torch.bfloat16):
        assert backend_on_cpu((14, 14)) == "matmul"


def test_a_gpu_gets_triton_only_by_its_entry_in_the_table(on_gpu):
    assert (on_gpu((9, 0)), on_gpu((9, 0), side=28)) == ("matmul", "fft")
    choice.MEASURED["sm_90", torch.bfloat16] = {"triton": 16, "axes": 56}
    assert [on_gpu((9, 0), side=side) for side in (14, 28, 112)] == ["triton", "axes", "fft"]
    assert on_gpu((8, 0)) == on_gpu((9, 0), dtype=torch.float32) == "matmul"
    assert on_gpu((9, 0), has_triton=False) == "axes"
    assert {"triton", "axes"} <= set(GlobalFilter(1, (14, 14))._filter.backends)


def test_triton_can_be_forced_on_an_unchecked_gpu(on_gpu):
    assert on_gpu((8, 6), "triton") == "triton"


@pytest.mark.parametrize(
    ("case", "reason", "instead"),
    [
        ({"capability": (7, 0)}, "8.0 or later", "matmul"),
        ({"capability": (9, 0), "has_triton": False}, "not installed", "matmul"),
        ({"capability": (9, 0), "dtype": torch.float64}, "fp64", "matmul"),
        ({"capability": (9, 0), "side": 22}, "too large", "fft"),
    ],
)
def test_forced_triton_gives_way_with_a_warning(on_gpu, case, reason, instead):
    with pytest.warns(UserWarning, match=reason):
        assert on_gpu(requested="triton", **case) == instead


@pytest.mark.parametrize("grid", [(4, 4), (30, 30)])
def test_forced_triton_still_computes_on_a_cpu(grid):
    ours, plain = (GlobalFilter(2, grid, backend=backend) for backend in ("triton", "fft"))
    plain.load_state_dict(ours.state_dict())
    x = torch.randn(1, *grid, 2)
    with pytest.warns(UserWarning, match="plain PyTorch"):
        torch.testing.assert_close(ours(x), plain(x))


def test_the_environment_forces_every_layer_left_on_auto(monkeypatch):
    monkeypatch.setenv(choice.BACKEND_VARIABLE, "fft")
    assert (backend_on_cpu((8, 8)), backend_on_cpu((8, 8), backend="matmul")) == ("fft", "matmul")
    monkeypatch.setenv(choice.BACKEND_VARIABLE, "fast")
    with pytest.raises(InputError, match=r"DCCBENCH_BACKEND must be one of auto, .* not 'fast'"):
        GlobalFilter(1, (8, 8))


def test_matmul_refuses_a_grid_whose_matrices_would_fill_memory():
    with pytest.raises(ValueError, match="up to 4096 tokens"):
        GlobalFilter(1, (65, 65), backend="matmul")


@pytest.mark.slow
def test_layers_on_different_back_ends_compile_as_one_graph():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(
        *(
            DynamicCircularConv(4, (4, 5), 2, gate="one_plus_alpha", backend=b)
            for b in ("auto", "matmul", "fft")
        )
    )
    x = torch.randn(2, 4, 5, 4, requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    assert_close(mixer_outcome(layers, x, compiled), mixer_outcome(layers, x), 1e-5)


@pytest.mark.parametrize(
    ("backend", "operator"), [("auto", "axes_filter"), ("axes", "axes_filter"), ("triton", "fused_filter")]
)
@pytest.mark.parametrize("flag_is_folded", [False, True], ids=["this torch", "as torch 2.11"])
def test_a_compiled_graph_holds_the_kernel(monkeypatch, backend, operator, flag_is_folded):
    monkeypatch.setattr(fused, "obstacle", lambda *_: None)
    if flag_is_folded:
        # This one is true in whatever torch.compile traces, and false in what it calls.
        monkeypatch.setattr(torch.compiler, "is_exporting", torch.compiler.is_dynamo_compiling)

    code = compiled_code(DynamicCircularConv(4, (4, 5), 2, backend=backend), torch.randn(2, 4, 5, 4))

    assert f"dccbench.{operator}" in code
    assert "rfft2" not in code


def test_torch_func_gets_a_back_end_that_it_can_transform():
    torch.manual_seed(0)
    mixer, x = DynamicCircularConv(4, (4, 5), 2), torch.randn(3, 4, 5, 4, requires_grad=True)
    per_image = torch.func.vmap(torch.func.grad(lambda image: mixer(image[None]).square().sum()))(x)
    assert_close([per_image], [mixer_outcome(mixer, x)[1]], 1e-5)


@pytest.mark.parametrize("backend", ["auto", "axes"])
def test_forward_mode_gives_the_right_tangent(backend):
    torch.manual_seed(0)
    mixer, (x, direction) = GlobalFilter(4, (4, 5), backend=backend), torch.randn(2, 3, 4, 5, 4)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(mixer(forward_ad.make_dual(x, direction))).tangent
    assert_close([tangent], [mixer(direction)], 1e-5)


def test_forward_mode_follows_a_tangent_on_any_one_weight():
    torch.manual_seed(0)
    ours, plain = (DynamicCircularConv(4, (4, 5), 2, backend=backend) for backend in ("axes", "fft"))
    x, weights = torch.randn(3, 4, 5, 4, requires_grad=True), dict(ours.named_parameters())
    for name, weight in weights.items():
        with forward_ad.dual_level():
            given = weights | {name: forward_ad.make_dual(weight, torch.randn_like(weight))}
            outputs = [torch.func.functional_call(mixer, given, x) for mixer in (ours, plain)]
            assert_close(*(forward_ad.unpack_dual(y) for y in outputs), 1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_pytorchs_operators_alone(strict):
    torch.manual_seed(0)
    mixer, x = DynamicCircularConv(4, (4, 5), 2), torch.randn(3, 4, 5, 4)
    program = torch.export.export(mixer, (x,), strict=strict)
    assert "dccbench" not in program.graph_module.code
    assert_close([program.module()(x)], [mixer(x)], 1e-5)


@pytest.mark.parametrize("backend", ["auto", "matmul", "fft"])
@pytest.mark.parametrize("assign", [True, False], ids=["assign", "to_empty"])
def test_a_layer_built_on_the_meta_device_is_right_once_loaded(backend, assign):
    real, x = DynamicCircularConv(4, (4, 5), 2, backend=backend), torch.randn(3, 4, 5, 4)
    with torch.device("meta"):
        late = DynamicCircularConv(4, (4, 5), 2, backend=backend)
    (late if assign else late.to_empty(device="cpu")).load_state_dict(real.state_dict(), assign=assign)
    assert torch.equal(late(x), real(x))


def test_every_back_end_counts_the_same_macs():
    counts = [
        count_parts(create_model("dccnet_nano", img_size=16, depth=1, backend=backend), "nano", 16)
        for backend in ("fft", "auto", "triton", "axes", "matmul")
    ]
    assert all(count == counts[0] for count in counts)
