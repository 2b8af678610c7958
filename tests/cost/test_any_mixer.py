"""Whatever a mixer does is counted, declared or named. None of it is refused."""

import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dccbench.cost.count import add_up, count_parts
from dccbench.errors import InputError
from dccbench.models.backbone import MixerNet
from tests.support import TINY, read_csv, results, succeed

DEPTH, SIDE, WIDTH = 2, 4, 64
VALUES = DEPTH * SIDE * SIDE * WIDTH


class Mixer(nn.Module):
    def __init__(self, function, declared_macs=None):
        super().__init__()
        self.function, self.declared_macs = function, declared_macs
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.proj(self.function(x))


def network(*arguments):
    return MixerNet(
        [lambda *_: Mixer(*arguments)],
        img_size=SIDE,
        patch_size=1,
        embed_dim=WIDTH,
        depth=DEPTH,
        num_classes=2,
    )


def cost(*arguments):
    return add_up(count_parts(network(*arguments), "net", SIDE))


@pytest.fixture(scope="module")
def plain():
    """The MACs of all but the mixer's function."""
    return cost(lambda x: x).macs


def convolved(x):
    return F.conv2d(x.movedim(3, 1), torch.ones(WIDTH, 1, 13, 13), padding=6, groups=WIDTH).movedim(1, 3)


def unfolded(x):
    patches = F.unfold(x.movedim(3, 1), 13, padding=6).view(1, WIDTH, 169, SIDE, SIDE)
    return (patches * torch.ones(WIDTH, 169, 1, 1)).sum(2).movedim(1, 3)


def broadcast(x):
    return (x[..., None] * torch.ones(WIDTH, 169)).sum(-1)


@pytest.mark.parametrize("function", [convolved, unfolded, broadcast])
def test_a_depthwise_convolution_costs_the_same_however_it_is_written(function, plain):
    counted = cost(function)
    assert (counted.macs - plain, counted.macs_note) == (169 * VALUES, "")


@pytest.mark.parametrize(
    ("function", "operations"),
    [
        (lambda x: sum(x.roll(shift, 1) * torch.ones(WIDTH) for shift in range(49)), 2 * 49),
        (lambda x: F.avg_pool2d(x.movedim(3, 1), 7, 1, 3).movedim(1, 3), 49),
        (lambda x: (x[..., None] - torch.ones(20)).abs().sum(-1), 3 * 20),
    ],
)
def test_much_elementwise_work_is_shown_beside_the_macs(function, operations, plain):
    counted = cost(function)
    assert (counted.macs, counted.elementwise_ops) == (plain, operations * VALUES)
    assert f"{operations * VALUES:,} elementwise" in counted.macs_note


class Visible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x @ torch.eye(WIDTH)


def test_the_work_inside_an_autograd_function_is_counted(plain):
    counted = cost(Visible.apply)
    assert (counted.macs - plain, counted.macs_note) == (WIDTH * VALUES, "")


@torch.library.custom_op("tests::scan", mutates_args=())
def own_operator(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


def extension(x):
    """All that shows of a C++ kernel is the memory that it was given."""
    return torch.empty_like(x)


def launch(x):
    """As a Triton kernel that adds to zeros does."""
    y = torch.zeros_like(x)
    y.data_ptr()
    return y


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.movedim(3, 1).matrix_exp().movedim(1, 3), "linalg_matrix_exp"),
        (own_operator, "tests::scan"),
        (lambda x: torch.from_numpy(x.numpy().cumsum(1)), "code outside PyTorch in Mixer"),
        (launch, "code outside PyTorch in Mixer"),
        (lambda x: x + extension(x), "code outside PyTorch in Mixer"),
    ],
)
def test_work_with_no_formula_is_named_and_the_rest_is_counted(function, named, plain):
    counted = cost(function)
    assert (counted.macs, counted.uncounted) == (plain, (named,))
    assert counted.macs_note == f"incomplete, without {named}"


def test_a_mixer_that_cannot_be_watched_is_left_out_whole(plain):
    def refuses_modes(x):
        assert not torch.overrides.has_torch_function([x])
        return x

    counted = cost(refuses_modes)
    assert (counted.macs, counted.uncounted) == (plain - WIDTH * VALUES, ("all of Mixer",))


@pytest.mark.parametrize("declared", [0, 1000, 1e3])
def test_a_declared_cost_replaces_the_count_and_says_so(declared, plain):
    counted = cost(own_operator, declared)
    assert counted.macs == counted.macs_without_fft == plain - WIDTH * VALUES + DEPTH * declared
    assert (counted.declared_macs, counted.uncounted) == (DEPTH * declared, ())
    assert "declared" in counted.macs_note


@pytest.mark.parametrize("declared", [-1, float("nan"), "many", len])
def test_a_declared_cost_is_a_number(declared):
    with pytest.raises(InputError, match=r"Mixer.declared_macs is .* number of MACs"):
        cost(own_operator, declared)


def test_a_failing_forward_pass_is_an_error_and_leaves_nothing_behind(plain):
    model = network(lambda x: x @ x)
    with pytest.raises(InputError, match="model net: fails on one 4 px image: RuntimeError"):
        count_parts(model, "net", SIDE)
    assert model.training
    assert cost(lambda x: x).macs == plain


def test_a_model_is_counted_on_its_own_device(plain):
    def not_on_a_cpu(x):
        assert x.is_meta
        return x

    assert add_up(count_parts(network(not_on_a_cpu).to("meta"), "net", SIDE)).macs == plain


def test_what_a_mixer_caches_while_it_is_counted_can_be_trained_with():
    table = cache(lambda: torch.eye(WIDTH))
    model = network(lambda x: x @ table())
    count_parts(model, "net", SIDE)
    model(torch.ones(1, 3, SIDE, SIDE)).sum().backward()
    assert model.pos_embed.grad.any()


@pytest.mark.slow
def test_an_incomplete_count_trains_and_is_marked(tmp_path):
    (tmp_path / "exp.py").write_text(
        "from torch import nn\n"
        "class Exp(nn.Module):\n"
        "    def __init__(self, dim, grid):\n"
        "        super().__init__()\n"
        "    def forward(self, x):\n"
        "        return (x.movedim(3, 1) / 9).contiguous().matrix_exp().movedim(1, 3)\n"
    )
    model, out = tmp_path / "exp.toml", tmp_path / "out"
    model.write_text('mixer = "exp.py:Exp"\n[arguments]\nembed_dim = 16\ndepth = 1\npatch_size = 4\n')
    note = "incomplete, without linalg_matrix_exp"

    succeed("run", TINY, "--models", model, "--set", "steps=2", "--out", out)
    assert results(out)[0]["uncounted"] == ["linalg_matrix_exp"]
    assert read_csv(out / "tables" / "summary.csv")[0]["macs_note"] == note
    assert note in (out / "tables" / "summary.md").read_text()

    shown = succeed("profile", model, "dccnet_nano", "--size", 8)
    assert f"* exp: {note}" in shown.out
    as_json = succeed("profile", model, "dccnet_nano", "--size", 8, "--json")
    assert [entry["macs_note"] for entry in json.loads(as_json.out)] == [note, ""]
    assert note in as_json.err
