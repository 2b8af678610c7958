"""Mixers as papers' repositories write them run unchanged, as their authors meant."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.models.registry import resolve_model
from tests.support import TINY, refused, results, run_folders, succeed

SOURCE = """
import torch
from torch import nn
from torch.nn import functional as F
{more}

class Base(nn.Module):
    def __init__(self, dim, kernel_size=3):
        super().__init__()
        self.given = kernel_size

class Mixer({base}):
    def __init__(self, {parameters}):
        {init}

    def forward(self, {forward}):
        return {result}
{methods}
"""
PARTS = {"more": "", "base": "nn.Module", "parameters": "dim", "init": "super().__init__()"}
PARTS |= {"forward": "x", "result": "x", "methods": ""}


@pytest.fixture
def model(tmp_path):
    def write(keys="", **parts):
        (tmp_path / "m.py").write_text(SOURCE.format(**PARTS | parts))
        file = tmp_path / "mine.toml"
        file.write_text(
            f'mixer = "m.py:Mixer"\n{keys}\n[arguments]\nembed_dim = 8\ndepth = 1\npatch_size = 2'
        )
        return str(file)

    return write


def mixer_of(file):
    return create_model(file, img_size=(8, 12)).blocks[0].mixer


@pytest.mark.parametrize(
    ("parameters", "kept", "keys", "given"),
    [
        ("dim, grid", "grid", "", (4, 6)),
        ("channels, hw", "hw", "", (4, 6)),
        ("dim, window_grid", "window_grid", "", (4, 6)),
        ("dim, grid=None", "grid", "", (4, 6)),
        ("dim, heads=2, *, grid", "heads, grid", "", (2, (4, 6))),
        ("dim, layer_index, grid", "layer_index, grid", "", (0, (4, 6))),
        ("*given", "given", "", (8, (4, 6))),
        ("*given, layer_index=None", "given, layer_index", "", ((8, (4, 6)), 0)),
        ("dim, grid_size=(14, 14)", "grid_size", "", (4, 6)),
        ("dim, input_resolution=None", "input_resolution", "", (4, 6)),
        ("dim, grid_size=5", "grid_size", "", 5),
        ("channels, grid, dim=-1", "channels, dim", "", (8, -1)),
        ("pool_size=3, **kwargs", "pool_size, kwargs", "", (3, {"dim": 8})),
        ("pool_size=3", "pool_size", "", 3),
        ("*, dim, grid", "dim, grid", "", (8, (4, 6))),
        ("dim, kernel_size=3", "kernel_size", "", 3),
        ("dim, qkv_bias=False", "qkv_bias", "", False),
        ("dim, **kwargs", "kwargs", "", {}),
        ("dim, size", "size", "mixer_arguments = {size = 5}", 5),
    ],
)
def test_the_grid_goes_only_to_a_constructor_that_asks(model, parameters, kept, keys, given):
    file = model(keys, parameters=parameters, init=f"super().__init__(); self.given = {kept}")
    assert mixer_of(file).given == given


def test_a_constructor_that_hands_everything_on_asks_for_what_its_base_does(model):
    assert mixer_of(model(base="Base", parameters="*a, **k", init="super().__init__(*a, **k)")).given == 3


def test_a_mixer_with_no_constructor_is_given_nothing(model):
    bare = "class Bare(nn.Module):\n    def forward(self, x):\n        return x\nMixer = Bare"
    assert type(mixer_of(model(methods=bare))).__name__ == "Bare"


@pytest.mark.parametrize("second", ["kernel_size", "window_size", "num_heads", "causal", "n: int"])
def test_a_setting_with_no_value_is_asked_for_and_not_given_the_grid(model, second):
    with pytest.raises(InputError, match=f"{second.partition(':')[0]}.*mixer_arguments"):
        mixer_of(model(parameters=f"dim, {second}"))


@pytest.mark.parametrize(
    ("layout", "forward", "result"),
    [
        ("nchw", "x", "x.view(len(x), 8, -1).view_as(x).roll(1, 2)"),
        ("nlc", "x", "x.roll(6, 1)"),
        ("nlc", "x, H, W", "x.view(-1, H, W, 8).roll(1, 1).flatten(1, 2)"),
    ],
)
def test_a_stated_layout_is_what_the_mixer_is_given(model, layout, forward, result):
    mixer = mixer_of(model(f'mixer_layout = "{layout}"', forward=forward, result=result))
    tokens = torch.randn(2, 4, 6, 8)
    assert torch.equal(mixer(tokens), tokens.roll(1, 1))


@pytest.mark.parametrize(
    ("layout", "result"), [("nchw", "F.conv2d(x, torch.ones(8, 8, 1, 1))"), ("nlc", "x.bmm(x.mT).bmm(x)")]
)
def test_a_mixer_that_runs_only_in_another_layout_is_told_which(model, layout, result):
    with pytest.raises(InputError, match=f'mixer_layout = "{layout}"'):
        mixer_of(model(result=result))


def test_a_layout_is_part_of_the_network_unless_it_is_the_default(model, tmp_path):
    unstated, *stated = (
        resolve_model(model(keys), 8).identity()
        for keys in ("", 'mixer_layout = "nhwc"', 'mixer_layout = "nlc"')
    )
    assert [each == unstated for each in stated] == [True, False]
    with pytest.raises(InputError, match="input's shape"):
        mixer_of(model('mixer_layout = "nlc"', result="x.mT"))
    (tmp_path / "bundled.toml").write_text('mixer = "pooling"\nmixer_layout = "nchw"')
    with pytest.raises(InputError, match="a mixer of your own"):
        create_model(tmp_path / "bundled.toml")


def test_a_mixer_whose_train_returns_nothing_stays_in_the_network(model):
    mixer = mixer_of(model(methods="    def train(self, mode=True):\n        super().train(mode)"))
    assert (type(mixer).__name__, mixer.training) == ("Mixer", True)


REGISTERS = """
import timm
@timm.models.register_model
def test_vit(**_):
    return nn.Linear(1, 1)
"""


def test_a_name_that_a_file_registers_with_timm_is_that_files_alone(model):
    before = timm.get_pretrained_cfg("test_vit")
    file = model(more=REGISTERS, init="super().__init__(); self.inner = timm.create_model('test_vit')")

    assert type(mixer_of(file).inner) is torch.nn.Linear
    assert type(create_model("test_vit", img_size=32)).__name__ == "VisionTransformer"
    assert timm.get_pretrained_cfg("test_vit") == before


def test_a_timm_name_that_the_caller_replaced_is_refused(monkeypatch):
    monkeypatch.setitem(timm.models._registry._model_entrypoints, "deit_tiny_patch16_224", lambda **_: None)
    with pytest.raises(InputError, match="has replaced timm's deit_tiny_patch16_224"):
        create_model("deit_nano", img_size=8)


def test_a_mixer_says_how_its_weights_are_resized_or_is_told_to(model, tmp_path):
    table = {"parameters": "dim, grid", "init": "super().__init__(); self.f = nn.Linear(grid[0], 1)"}
    save_file(weights := create_model(model(**table), img_size=8).state_dict(), tmp_path / "w.safetensors")

    def resized(result=None):
        methods = f"    def resize_weight(self, name, stored):\n        return {result}" if result else ""
        file = model(**table, methods=methods)
        return create_model(file, img_size=16, checkpoint=tmp_path / "w.safetensors").blocks[0].mixer

    doubled = resized("{'f.weight': stored.repeat(1, 2)}[name]")
    assert torch.equal(doubled.f.weight, weights["blocks.0.mixer.f.weight"].repeat(1, 2))
    for result, message in [
        (None, "Mixer does not say how its weights are resized.*resize_weight"),
        ("stored", r"must turn f\.weight from \[1, 4\] into a tensor of shape \[1, 8\]"),
        ("1 / 0", r"m\.py, line \d+: ZeroDivisionError"),
    ]:
        with pytest.raises(InputError, match=message):
            resized(result)


@pytest.mark.slow
def test_the_method_can_be_added_after_training_but_not_with_another_edit(model, tmp_path):
    table = {"parameters": "dim, grid", "init": "super().__init__(); self.f = nn.Linear(grid[0], 1)"}
    mixes = "x.roll(1, 2) * self.f(x.movedim(1, 3)).movedim(3, 1)"
    resize = "    def resize_weight(self, name, stored):\n        return stored.repeat(1, 2)"
    run = ("run", TINY, "--models", model(**table, result=mixes), "--set", "steps=1")
    succeed(*run, "--out", tmp_path / "small")
    (small,) = run_folders(tmp_path / "small")
    fine_tune = (*run, "--set", "image_size=16", "--init", small, "--out", tmp_path / "large")

    assert "resize_weight" in refused(*fine_tune)
    model(**table, result=f"x + {mixes}", methods=resize)
    assert "another network" in refused(*fine_tune)
    file = model(**table, result=mixes, methods=resize)
    succeed(*fine_tune)
    assert len(results(tmp_path / "large")) == 1
    assert "top-1" in succeed("eval", small, "--model", file, "--size", 16, "--data", "digits").out
