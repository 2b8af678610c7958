import json

import pytest
import torch

import dccbench
from dccbench.data.dataset import open_dataset
from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.models.registry import resolve_model
from dccbench.spec.run import RunSpec
from dccbench.spec.suite import load_suite
from dccbench.study.checks.trial import try_model
from dccbench.study.expand import expand
from dccbench.study.match import matched
from tests.support import ROOT, TINY, refused, results, run_folders, succeed

NETWORK = """
import torch
from timm.layers import DropPath
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, width, rate):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Conv2d(width, width, 3))
        self.skip, self.last, self.calls = DropPath(rate), nn.LazyLinear(num_classes), 0

    def train(self, mode=True):
        super().train(mode)

    def forward(self, images):
        y = self.last(self.skip(self.body(images)).mean((2, 3)))
        return {result}

def build(num_classes, img_size, width=8, {more}):
    return Net(num_classes, width, {rate})
"""


@pytest.fixture
def network(tmp_path):
    def write(result="y", more="", rate="0", keys='width_argument = "width"'):
        (tmp_path / "net.py").write_text(NETWORK.format(result=result, more=more, rate=rate))
        (tmp_path / "net.toml").write_text(f'architecture = "net.py:build"\n{keys}')
        return str(tmp_path / "net.toml")

    return write


def tried(model, **budget):
    budget = load_suite(str(TINY)).budget.model_copy(update={"image_size": 8, "drop_path": 0.0, **budget})
    data = open_dataset("digits").spec
    return try_model(
        RunSpec(suite="", model=resolve_model(model, 8), seed=0, budget=budget, data=data), "cpu"
    )


def arms(tmp_path, models, keys="", **flags):
    (tmp_path / "suite.toml").write_text(f'extends = "{TINY}"\nmodels = {models}\n{keys}')
    suite = load_suite(str(tmp_path / "suite.toml"), **flags)
    return matched(suite, expand(suite), 10, "cpu")


def test_a_network_is_trained_counted_copied_scored_and_loaded(network, tmp_path):
    out, model = tmp_path / "out", network()
    succeed("run", TINY, "--models", model, "--set", "steps=2", "--set", "drop_path=0", "--out", out)
    (result,), (folder,) = results(out), run_folders(out)

    assert result["params"] == (27 + 1) * 8 + 2 * 8 + (72 + 1) * 8 + (8 + 1) * 10
    assert (folder / "mixer" / "net.py").read_text() == (tmp_path / "net.py").read_text()
    assert "--model" in refused("eval", folder, "--data", "digits")
    scored = json.loads(succeed("eval", folder, "--model", model, "--data", "digits", "--json").out)
    assert scored["top1"] == pytest.approx(result["top1"])
    loaded = dccbench.load_model(folder, model=folder / "mixer")
    assert (type(loaded).__name__, loaded.training) == ("Net", False)

    other_classes = create_model(model, num_classes=3, img_size=8, checkpoint=folder / "weights.safetensors")
    assert torch.equal(other_classes.body[0].weight, loaded.body[0].weight)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("y - y.mean(0)", "others in its batch"),
        ("y[:, :5]", r"returns \(3, 5\)"),
        ("(y, y) if self.training else y", "returns a tuple"),
        ("y.softmax(1)", "probabilities"),
        ("setattr(self, 'calls', self.calls + 1) or y", "calls changes at each call"),
        ("y.view(7)", r"net\.py, line 17: RuntimeError"),
    ],
)
def test_a_network_gets_a_mixers_checks(network, result, message):
    with pytest.raises(InputError, match=message):
        tried(network(result))


def test_a_network_that_is_named_as_a_mixer_is_told_where_it_goes(network, tmp_path):
    network()
    with pytest.raises(InputError, match="as the architecture"):
        create_model(f"{tmp_path}/net.py:build")


def test_the_budgets_drop_path_reaches_a_network_or_it_is_refused(network):
    takes_it = network(more="drop_path_rate=0.3", rate="drop_path_rate")
    assert tried(takes_it, drop_path=0.1).own_regularisation == ()
    assert create_model(takes_it, img_size=8, drop_path_rate=0.1).skip.drop_prob == 0.1
    for more in ("", "**swallowed"):
        with pytest.raises(InputError, match="has no drop path"):
            tried(network(more=more), drop_path=0.1)
    with pytest.raises(InputError, match="has no drop path"):
        tried(network("nn.functional.dropout(y, 0.1, self.training)", "**swallowed"), drop_path=0.1)


def test_a_misspelt_argument_is_not_lost_in_a_networks_kwargs(network):
    with pytest.raises(InputError, match=r"'widht' and ignores it. Did you mean 'width'"):
        tried(network(more="**swallowed", keys="[arguments]\nwidht = 4"))


def test_match_changes_the_width_that_a_network_names_and_keeps_a_pyramids_proportions(network, tmp_path):
    match = 'match = {params = "gfnet_nano"}'
    for arm in arms(tmp_path, [network(), "gfnet_pyramid_nano"], match):
        built = create_model(arm.entry.model, img_size=8, num_classes=10, **arm.model.arguments)
        assert sum(each.numel() for each in built.parameters()) == pytest.approx(arm.match_count, rel=0.03)
    first, second = arm.model.arguments["embed_dim"]
    assert second == 2 * first != 64
    with pytest.raises(InputError, match="width_argument"):
        arms(tmp_path, [network(keys="")], match)


def test_a_grid_varies_the_models_that_have_its_key_beside_the_others(network, tmp_path):
    lone = f"{ROOT}/docs/example/pool_mixer.py:PoolMixer"
    models = [lone, "pooling_nano", "gfnet_nano", network()]
    found = arms(tmp_path, models, grid=["window=3,5", "width=4"])

    assert [(arm.model.name, arm.values) for arm in found] == [
        ("PoolMixer", {"window": 3}),
        ("pooling_nano", {"window": 3}),
        ("gfnet_nano", {}),
        ("net", {"width": 4}),
        ("PoolMixer", {"window": 5}),
        ("pooling_nano", {"window": 5}),
    ]
    assert (found[4].model.user_code.arguments, found[5].model.arguments["window"]) == ({"window": 5}, 5)
    assert found[2].model == arms(tmp_path, ["gfnet_nano"])[0].model
    assert found[3].model.arguments == {"width": 4}
    typo = ("run", TINY, "--models", "pooling_nano", "--grid", "windw=3,5", "--out", tmp_path / "out")
    assert "Did you mean 'window'" in refused(*typo)
