import json
import math
from functools import partial

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dccbench.cost.count import add_up, cost_of, count_parts, profile_model
from dccbench.cost.fvcore_count import fvcore_macs
from dccbench.cost.watch import work_by_module
from dccbench.kernels.linear import OneDnnLinear, use_onednn
from dccbench.models import create_model
from dccbench.records.costs import read_costs
from dccbench.spec.model import load_model
from tests.models.undrawn import undrawn
from tests.support import FIXTURES, succeed

# fvcore's counts for the authors' own code at 224 px, with attention unfused and FFTs left out.
REFERENCE_MACS = {
    "t2t_vit_7": 1_156_470_316,
    "deit_ti": 1_258_411_200,
    "gmlp_ti": 1_344_167_424,
    "pit_ti": 702_020_096,
    "tnt_ti": 1_417_857_984,
    "gfnet_ti": 1_278_188_544,
    "localvit_t": 1_278_868_416,
    "vitae_t": 1_769_293_164,
    "pvt_t": 1_943_774_976,
    "swin_t": 4_509_194_496,
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def macs(function, *inputs):
    counted = cost_of(work_by_module(Calls(function), *inputs).values())
    assert not counted.uncounted
    return counted.macs


def real(*shape):
    return torch.ones(shape)


def complex_(*shape):
    return torch.ones(shape, dtype=torch.complex64)


@undrawn()
def cost(name, size=224, **arguments):
    return add_up(count_parts(create_model(name, img_size=size, **arguments), name, size))


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        (torch.matmul, [real(4, 4), real(10, 4, 4)], 640),
        (torch.matmul, [real(10, 4, 4), real(4)], 160),
        (torch.matmul, [complex_(4, 4), complex_(10, 4, 4)], 4 * 640),
        (F.linear, [real(2, 3, 5), real(7, 5)], 210),
        (torch.baddbmm, [real(2, 3, 7), real(2, 3, 5), real(2, 5, 7)], 210),
        (torch.mul, [complex_(3, 5, 7), complex_(7)], 4 * 105),
        (torch.mul, [real(3, 5), real(3, 5)], 0),
        (lambda x, w: (x[:, None] * w).sum(2), [real(3, 5), real(7, 5)], 105),
        (lambda x, w: (x * w).transpose(0, 1).sum(0), [real(3, 5), real(5)], 15),
        (lambda x, w: (x * w).relu().sum(1), [real(3, 5), real(5)], 0),
        (lambda x: (x * x).mean(1), [real(3, 5)], 0),
        (lambda *xs: torch.einsum("ij,jk,kl->il", *xs), [real(2, 3), real(3, 5), real(5, 7)], 30 + 70),
        (lambda a, b: torch.tensordot(a, b, 2), [real(2, 3, 5), real(3, 5, 7)], 210),
        (torch.cdist, [real(2, 3, 5), real(2, 7, 5)], 210),
        (torch.cdist, [real(30, 5), real(40, 5)], 6000),
        (torch.linalg.solve, [torch.eye(6).repeat(2, 1, 1), real(2, 6, 5)], 2 * (72 + 36 * 5)),
        (partial(torch.linalg.solve_triangular, upper=True), [torch.eye(6), real(6, 5)], 90),
        (torch.linalg.inv, [torch.eye(6)], 216),
        (torch.linalg.cholesky, [torch.eye(6)], 36),
        (lambda x: x.cumprod(1).logcumsumexp(1), [real(3, 5)], 0),
        (nn.Conv2d(4, 6, 3, padding="same", groups=2), [real(1, 4, 5, 5)], 6 * 25 * 2 * 9),
        (lambda x: x * 2, [complex_(3, 5)], 0),
        (
            lambda a, b: torch.einsum("bij,jk->bik", a, b),
            [real(3, 101, 103), real(103, 107)],
            3 * 101 * 103 * 107,
        ),
        (lambda a, b: torch.einsum("...ij,...jk", a, b), [real(2, 1, 3, 5), real(4, 5, 7)], 8 * 105),
        (lambda a, b: torch.einsum("bi,ij->bj", a, b), [complex_(2, 3), complex_(3, 5)], 4 * 30),
        (
            F.scaled_dot_product_attention,
            [real(2, 3, 5, 8), real(2, 3, 7, 8), real(2, 3, 7, 4)],
            2 * 3 * 5 * 7 * (8 + 4),
        ),
        (lambda x: torch.fft.rfft2(x, dim=(1, 2)), [real(3, 8, 8, 5)], 15 * 64 * 6),
        (lambda x: torch.fft.irfft2(x, s=x.shape[1:2] * 2, dim=(1, 2)), [complex_(3, 8, 5, 5)], 15 * 64 * 6),
        (lambda x: torch.fft.irfft2(x, s=(7, 7)), [complex_(7, 4)], round(49 * math.log2(49))),
        (lambda x: torch.fft.rfft(x, n=16), [real(3, 8)], 3 * 16 * 4),
        (lambda x: torch.fft.rfft(x, n=2 * x.shape[-1]), [real(3, 8)], 3 * 16 * 4),
        (lambda x: torch.fft.fft(x, dim=0), [complex_(8, 3)], 2 * 3 * 8 * 3),
        (torch.fft.fft2, [complex_(3, 4, 8)], 2 * 3 * 32 * 5),
        (torch.fft.rfftn, [real(2, 4, 8)], 64 * 6),
    ],
)
def test_each_formula(function, inputs, expected):
    assert macs(function, *inputs) == expected


@pytest.mark.parametrize("fused", [True, False])
def test_fused_attention_counts_as_the_unfused_form_does(fused):
    timm.layers.set_fused_attn(fused)
    try:
        assert cost("deit_ti").macs == 1_258_411_200
    finally:
        timm.layers.set_fused_attn(True)


def test_the_fourier_mixers_cost_what_the_docs_say():
    tokens, bins, width, depth = 196, 14 * 8, 256, 2
    transforms, product = 2 * round(width * tokens * math.log2(tokens)), 4 * bins * width
    gate = 2 * 14 * width + 2 * 4 * width * 16
    gfnet, dccnet = (cost(name, depth=depth) for name in ("gfnet_ti", "dccnet_ti"))

    assert gfnet.macs - gfnet.macs_without_fft == depth * (transforms + product)
    assert dccnet.macs - gfnet.macs == depth * (gate + product)
    assert dccnet.macs_without_fft - gfnet.macs_without_fft == depth * gate


class Tokens(nn.Module):
    """Runs a layer on an 8 px image's 24 rows, as tokens of width 8."""

    def __init__(self, layer, inputs=1):
        super().__init__()
        self.layer, self.inputs = layer, inputs

    def forward(self, images):
        return self.layer(*[images.flatten(1, 2)] * self.inputs)[0]


def test_pytorchs_own_sequence_layers():
    attention = Tokens(nn.MultiheadAttention(8, 2, batch_first=True), inputs=3)
    lstm = Tokens(nn.LSTM(8, 5, batch_first=True, bidirectional=True))
    assert add_up(count_parts(attention, "net", 8)).macs == 24 * 4 * 8 * 8 + 2 * 24 * 24 * 8
    assert add_up(count_parts(lstm, "net", 8)).macs == 2 * 24 * 4 * 5 * (8 + 5)


class ComplexLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(complex_(8, 3))

    def forward(self, images):
        return (torch.complex(images, images) @ self.weight).abs()


def test_complex_weights_count_as_pairs_and_their_products_as_four():
    counted = add_up(count_parts(ComplexLinear(), "net", 8))
    assert (counted.params, counted.macs) == (2 * 24, 4 * 24 * 24)


def test_the_parts_of_a_small_network():
    parts = profile_model(load_model("deit_nano", 8), 8, 10).parts
    tokens, width = 5, 64
    norm = 5 * tokens * width
    assert {name: part.macs for name, part in parts.items()} == {
        "embedding": 4 * 48 * width,
        "mixer": 4 * (norm + tokens * 4 * width**2 + 2 * tokens**2 * width),
        "mlp": 4 * (norm + tokens * 8 * width**2),
        "head": norm + 10 * width,
        "other": 0,
    }


def test_the_padding_of_a_faster_linear_layer_is_not_counted():
    use_onednn(layer := nn.Linear(3, 5))
    assert macs(layer, real(1001, 3)) == 1001 * 15
    assert type(layer) is OneDnnLinear


def test_counting_leaves_batch_norm_and_the_mode_alone():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    count_parts(model, "net", 8)
    assert model.training
    assert model[1].num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layer",
    [
        nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2),
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, affine=False),
        nn.InstanceNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(6, elementwise_affine=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    ],
    ids=str,
)
def test_fvcores_rules_are_kept(layer):
    from fvcore.nn import FlopCountAnalysis

    images = real(1, 4, 6, 6)
    assert macs(layer, images) == FlopCountAnalysis(layer.eval(), images).total() > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored", read_costs([]), ids=lambda cost: f"{cost.model}-{cost.image_size}-{cost.num_classes}"
)
@undrawn()
def test_the_stored_counts_are_what_counting_gives_today(stored):
    counted = profile_model(
        load_model(stored.model, stored.image_size), stored.image_size, stored.num_classes
    )
    assert counted == stored, "run `make costs`"
    assert counted.parts["other"].params == counted.parts["other"].macs == 0


def test_the_papers_convention_agrees_with_the_authors_code():
    counted = {cost.model: cost for cost in read_costs([]) if cost.num_classes == 1000}
    for key in ("macs_without_fft", "fvcore_macs"):
        found = {name: getattr(counted[name], key) for name in REFERENCE_MACS}
        assert found == pytest.approx(REFERENCE_MACS, rel=0.002)
    assert counted["deit_ti"].fvcore_macs == REFERENCE_MACS["deit_ti"]
    assert counted["gfnet_ti"].fvcore_macs == REFERENCE_MACS["gfnet_ti"]


@pytest.mark.parametrize("name", ["deit_nano", "attention_nano", "gfnet_nano", "dccnet_nano"])
def test_fvcore_counts_attention_and_no_fft(name):
    counted = profile_model(load_model(name, 16), 16, 10)
    assert counted.fvcore_macs == counted.macs_without_fft


def test_fvcore_counts_pytorchs_own_attention_layer():
    attention = Tokens(nn.MultiheadAttention(8, 2, batch_first=True), inputs=3)
    assert fvcore_macs(attention, real(1, 3, 8, 8)) == 24 * 4 * 8 * 8 + 2 * 24 * 24 * 8


def test_a_model_that_fvcore_cannot_trace_has_no_figure_from_it(tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\nclass Untraced(torch.nn.Identity):\n"
        "    def forward(self, x):\n        assert not torch.jit.is_tracing()\n        return x"
    )
    model = tmp_path / "m.toml"
    model.write_text('mixer = "m.py:Untraced"\n[arguments]\nembed_dim = 8\ndepth = 1\npatch_size = 4')
    untraced, traced = json.loads(succeed("profile", model, "gfnet_nano", "--size", 8, "--json").out)
    assert (untraced["fvcore_macs"], untraced["macs"] > 0) == (None, True)
    assert repr(traced["fvcore_macs"]) == repr(traced["macs_without_fft"])
    assert f"{traced['fvcore_macs']:,}" in succeed("profile", model, "gfnet_nano", "--size", 8).out


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
def test_attention_counts_the_same_whichever_kernel_a_device_picks(kernel):
    heads = real(1, 2, 16, 12)
    with sdpa_kernel(kernel):
        work = work_by_module(Calls(F.scaled_dot_product_attention), heads, heads, heads)
    assert (work[""].macs.total(), work[""].elementwise_ops) == (2 * 2 * 16 * 16 * 12, 0)


def test_pytorchs_own_attention_layer_reaches_no_devices_kernel():
    layer, tokens = nn.MultiheadAttention(24, 2, batch_first=True), real(1, 16, 24)
    assert macs(lambda x: layer(x, x, x, need_weights=False), tokens) == 16 * 4 * 24**2 + 2 * 16**2 * 24


def test_counts_stored_without_fvcores_still_open():
    (stored,) = read_costs([FIXTURES / "costs-v1"])[:1]
    assert (stored.model, stored.params, stored.fvcore_macs) == (
        "gfnet_nano",
        cost("gfnet_nano", 8).params,
        None,
    )


def test_profile_prints_json_alone_and_adds_to_a_folders_counts(tmp_path):
    printed = json.loads(
        succeed("profile", "dccnet_nano", "test_resnet", "--size", 32, "--json", "--out", tmp_path).out
    )
    succeed("profile", "dccnet_nano", "gfnet_nano", "--size", 32, "--out", tmp_path)

    assert [entry["model"] for entry in printed] == ["dccnet_nano", "test_resnet"]
    assert printed[0]["macs"] == cost("dccnet_nano", 32).macs
    stored = json.loads((tmp_path / "costs.json").read_text())["costs"]
    assert [entry["model"] for entry in stored] == ["dccnet_nano", "gfnet_nano", "test_resnet"]
