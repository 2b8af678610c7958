"""What is measured: the mixers, their MACs, and the memory of a pass."""

import math

import pytest
import torch
from timm.layers import Attention as TimmAttention

from dccbench.cost.count import add_up, count_parts
from dccbench.records.costs import find_cost, read_costs
from dccbench.records.scaling import PAPER_MIXERS, SCOPES, Network, Scaling
from dccbench.scaling.peak import peak_bytes
from dccbench.scaling.workload import Workload, build_module, count_unrun
from dccbench.spec.model import load_model
from tests.made_up_sweeps import paper_model, settings
from tests.support import ROOT

CPU = torch.device("cpu")
SMALL = Network(width=24, depth=2, patch_size=2, mlp_ratio=3, classes=7, reduction=4, heads=2)


def count_macs(mixer, scope, side, network):
    return count_unrun(paper_model(mixer, network), scope, side, network).macs


@pytest.mark.parametrize("mixer", ["attention", "attention_naive"])
def test_attention_is_timms(mixer):
    ours, theirs = (
        build_module(paper_model(mixer, SMALL), "mixer", 3, SMALL),
        TimmAttention(24, 2, qkv_bias=True),
    )
    theirs.load_state_dict(ours.state_dict())
    x = 3 * torch.randn(2, 3, 5, 24)

    torch.testing.assert_close(ours(x).flatten(1, 2), theirs(x.flatten(1, 2)))


@pytest.mark.parametrize("mixer", PAPER_MIXERS)
def test_the_meta_device_gives_the_macs_of_a_real_pass(mixer):
    side = 7
    parts = count_parts(
        build_module(paper_model(mixer, SMALL), "model", side, SMALL), mixer, side * SMALL.patch_size
    )

    assert count_macs(mixer, "model", side, SMALL) == add_up(parts).macs
    # The counter puts a block's first norm with its mixer.
    norm = 5 * side**2 * SMALL.width
    assert SMALL.depth * (count_macs(mixer, "mixer", side, SMALL) + norm) == parts["mixer"].macs


@pytest.mark.slow
def test_the_published_sweeps_macs_are_what_counting_gives_today():
    record = Scaling.read(ROOT / "results")
    points = [p for p in record.points if p.tokens == 224**2 or (p.scope, p.tokens) == ("mixer", 20**2)]

    assert len(points) > 20
    for point in points:
        model, side = record.subject(point.mixer).model, math.isqrt(point.tokens)
        assert count_unrun(model, point.scope, side, record.settings.network).macs == point.macs


def test_the_whole_model_at_224_px_is_dccnet_ti():
    cost = find_cost(read_costs([]), load_model("dccnet_ti", 224), 224, 1000)

    assert count_macs("dcc", "model", 14, Network()) == cost.macs
    assert (
        sum(p.numel() for p in build_module(paper_model("dcc"), "model", 14, Network()).parameters())
        == cost.params
    )


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("mixer", PAPER_MIXERS)
def test_every_mixer_runs_in_bf16_and_reaches_every_weight(mixer, scope):
    chosen = settings(precision="bf16", network=SMALL)
    workload = Workload.build(paper_model(mixer, SMALL), scope, "forward_backward", 6, chosen, CPU)
    dtypes, reached = [], []
    workload.module.register_forward_hook(
        lambda module, inputs, output: dtypes.append(
            (inputs[0].dtype, torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))
        )
    )
    for parameter in workload.module.parameters():
        parameter.register_hook(lambda gradient: reached.append(bool(gradient.isfinite().all())))

    workload.run()

    assert workload.backend == "fft" or mixer != "dcc_fft"
    assert dtypes == [(torch.float32, True, torch.bfloat16)]
    assert reached == [True] * len(list(workload.module.parameters()))


def test_a_mixer_alone_gets_the_dtype_that_it_gets_within_a_model():
    chosen, dtypes = settings(precision="bf16", network=SMALL), []
    alone, whole = (
        Workload.build(paper_model("dcc", SMALL), scope, "forward", 6, chosen, CPU) for scope in SCOPES
    )
    for block in whole.module.blocks:
        block.mixer.register_forward_pre_hook(lambda module, inputs: dtypes.append(inputs[0].dtype))

    whole.run()

    assert dtypes == [alone.batch.dtype] * SMALL.depth


def test_the_peak_is_the_most_held_at_once():
    held_before = torch.empty(10_000)

    def work():
        first = torch.empty(1000)
        second = torch.empty(500)
        del first
        return second, torch.empty(700), held_before

    assert [peak_bytes(work, CPU) for _ in range(2)] == [4 * 1500] * 2


@pytest.mark.parametrize("mode", ["forward", "forward_backward"])
def test_only_naive_attention_holds_the_scores(mode):
    chosen, side = settings(batch=1, network=SMALL), 40
    scores = 4 * SMALL.heads * side**4
    fused, naive = (
        peak_bytes(Workload.build(paper_model(mixer, SMALL), "mixer", mode, side, chosen, CPU).run, CPU)
        for mixer in ("attention", "attention_naive")
    )

    assert naive > 2 * scores
    assert fused < naive / 2


def test_only_the_tables_of_the_back_end_in_use_count_as_memory():
    workload = Workload.build(paper_model("global_filter"), "mixer", "forward", 14, settings(), CPU)
    along_axes = 8 * (2 * 16 * 14 + 2 * 28 * 28)

    assert workload.backend == "axes"
    assert (
        workload.resident_bytes == workload.batch.nbytes + workload.module.complex_weight.nbytes + along_axes
    )
