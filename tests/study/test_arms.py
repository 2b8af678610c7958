"""From a suite's entries, grid and `match` to the networks that are trained."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dccbench.cost.count import profile_model
from dccbench.errors import InputError
from dccbench.models.registry import resolve_model
from dccbench.spec.options import Options
from dccbench.spec.suite import load_suite
from dccbench.study.expand import expand
from dccbench.study.match import matched, nearest_width
from dccbench.study.plan import plan
from tests.support import TINY, refused


@pytest.fixture
def suite(tmp_path):
    def load(text, **flags):
        (tmp_path / "mine.toml").write_text(f"extends = '{TINY}'\n{text}")
        return load_suite(str(tmp_path / "mine.toml"), **flags)

    return load


def planned(suite, out):
    return plan(suite, out, Options(device="cpu"), ranks=1, command=[]).stages


def test_a_grid_runs_every_combination_and_shares_runs_with_the_plain_suite(suite, tmp_path):
    stages = planned(suite("seeds = [3, 0]\ngrid = {mixup = [0, 0.8], depth = [1, 4]}"), tmp_path)
    found = [(t.spec.seed, t.spec.budget.mixup, t.spec.model.arguments["depth"]) for t in stages.finals()]
    assert found == [(seed, mixup, depth) for seed in (3, 0) for mixup in (0, 0.8) for depth in (1, 4)]
    assert len({arm.cost.params for arm in stages.studies[0].arms}) == 2
    plain = planned(load_suite(str(TINY)), tmp_path)
    assert [arm.run_names for study in plain.studies for arm in study.arms] == [list(plain.tasks)]
    assert plain.tasks.keys() < stages.tasks.keys()


def test_a_changed_network_has_a_name_and_label_of_its_own(suite):
    arms = expand(
        suite(
            'models = ["gfnet_nano", {model = "gfnet_nano", arguments = {depth = 2}},'
            '{model = "attention_nano", name = "one_head", label = "1 head", mixer_arguments = {heads = 1}}]'
        )
    )
    assert [(arm.model.name, arm.model.label) for arm in arms] == [
        ("gfnet_nano", "GFNet-nano"),
        ("gfnet_nano_depth2", "GFNet-nano, depth 2"),
        ("one_head", "1 head"),
    ]
    assert arms[2].model.arguments["heads"] == 1


def test_a_grid_reaches_the_arguments_that_a_model_file_gives_its_mixer(suite, tmp_path):
    (tmp_path / "mix.py").write_text("class Mix: ...")
    (tmp_path / "net.toml").write_text('mixer = "mix.py:Mix"\nmixer_arguments = {taps = 3}')
    (arm,) = expand(suite('models = ["net.toml"]\ngrid = {taps = [5], depth = [2]}'))
    assert (arm.model.user_code.arguments, arm.model.arguments) == ({"taps": 5}, {"depth": 2})


def test_an_argument_that_a_model_lacks_is_refused_before_anything_is_written(tmp_path):
    out = tmp_path / "out"
    message = refused("run", TINY, "--models", "gfnet_nano", "--grid", "reduction=2,4", "--out", out)
    assert "reduction" in message
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("quantity", "other"), [("macs", "pooling_nano"), ("params", "attention_nano")])
def test_match_brings_a_model_to_the_count_at_each_point_of_the_grid(suite, quantity, other):
    text = f'models = ["dccnet_nano", "{other}"]\nmatch = {{{quantity} = "dccnet_nano"}}'
    loaded = suite(text, grid=["embed_dim=64,128", "depth=1"])
    arms = matched(loaded, expand(loaded), 10, "cpu")
    assert [arm.model for arm in arms[::2]] == [arm.model for arm in expand(loaded)[::2]]
    for reference, arm in zip(arms[::2], arms[1::2], strict=True):
        target, count = (getattr(profile_model(each.model, 8, 10), quantity) for each in (reference, arm))
        assert arm.match_count == target
        assert count == pytest.approx(target, rel=0.06)
    assert arms[1].model.arguments["embed_dim"] != resolve_model(other, 8).arguments["embed_dim"]


@pytest.mark.slow
def test_a_model_with_no_width_cannot_be_matched(suite):
    loaded = suite('models = ["resnet10t"]\nmatch = {params = "dccnet_nano"}')
    with pytest.raises(InputError, match="resnet10t has none"):
        matched(loaded, expand(loaded), 10, "cpu")


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([1, 3, 4, 8]), st.integers(4, 40), st.floats(24, 900), st.integers(0, 400))
def test_the_width_found_is_the_nearest_that_builds_to_within_a_step(heads, own, ideal, linear):
    def count_at(width):
        return None if width % heads else width * width + linear * width

    target = round(ideal * ideal + linear * ideal)
    found = nearest_width(count_at, own * heads, target)
    assert count_at(found)
    assert abs(found - ideal) <= heads * max(1, ideal / 32) / 2 + 1
