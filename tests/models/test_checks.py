import logging
import pickle
import textwrap
from contextlib import nullcontext

import pytest
import torch

from dccbench.data.dataset import open_dataset
from dccbench.errors import InputError
from dccbench.models.registry import resolve_model
from dccbench.spec.options import Options
from dccbench.spec.presets import bundled
from dccbench.spec.run import RunSpec
from dccbench.spec.suite import load_suite
from dccbench.study.checks.trial import checked_in_job, try_model
from dccbench.study.plan import plan
from tests.support import TINY, refused, results, succeed

MIXER = """
import os, random
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
from timm.layers import DropPath

SHARED = {{}}

class Mixer(nn.Module):
    def __init__(self, dim, grid, layer_index):
        super().__init__()
        self.index, self.f = layer_index, nn.Linear(dim, dim)
{init}

    def forward(self, x):
        t, y = x.flatten(1, 2), self.f(x.roll(1, 1))
        return {forward}

def counter(n=0):
    def tick():
        nonlocal n
        return (n := n + 1)
    return tick

def tick(calls=[0]):
    calls[0] += 1

class Clock:
    def __call__(self):
        self.n = getattr(self, "n", 0) + 1
"""


@pytest.fixture(scope="module")
def digits():
    return open_dataset("digits").spec


@pytest.fixture
def tried(digits, caplog):
    def tried(model, size=8, **budget):
        budget = load_suite(str(TINY)).budget.model_copy(update={"image_size": size, **budget})
        spec = RunSpec(suite="", model=resolve_model(str(model), size), seed=0, budget=budget, data=digits)
        caplog.clear()
        with caplog.at_level(logging.WARNING, "dccbench"):
            return try_model(spec, "cpu")

    return tried


@pytest.fixture
def mixer(tmp_path):
    def write(forward="y", init="", patch=2, keys=""):
        (tmp_path / "m.py").write_text(MIXER.format(init=textwrap.indent(init, " " * 8), forward=forward))
        model = tmp_path / "mine.toml"
        model.write_text(
            f'mixer = "m.py:Mixer"\n{keys}\n[arguments]\nembed_dim = 8\ndepth = 2\npatch_size = {patch}'
        )
        return model

    return write


BATCH = "others in its batch"
ROWS = "Mixer never mixes the rows"
COLUMNS = "each column of tokens for a whole sequence"
UNSAVED = "not saved with its weights"
ZERO_GAIN = "self.gain = nn.Parameter(torch.zeros(dim))"


@pytest.mark.parametrize(
    ("forward", "init", "message"),
    [
        ("self.a(t, t, t)[0].reshape(x.shape)", "self.a = nn.MultiheadAttention(dim, 2)", BATCH),
        ("self.a(t)[0].reshape(x.shape)", "self.a = nn.GRU(dim, dim)", BATCH),
        ("y.flip(0).cumsum(0).flip(0)", "", BATCH),
        ("y / len(x)", "", BATCH),
        ("y.permute(3, 0, 1, 2).reshape(x.shape)", "", BATCH),
        ("self.gain * y.softmax(0)", ZERO_GAIN, BATCH),
        ("1e-7 * (y - y.mean()) if self.index else y", "", BATCH),
        ("y", "torch.manual_seed(layer_index)", "global seed with torch.manual_seed"),
        ("torch.manual_seed(0) and y", "", "global seed with torch.manual_seed"),
        ("self.fs[0](y)", "self.fs = [nn.Linear(dim, dim)]", "Mixer.fs keeps layers in a plain list"),
        ("y * self.p['a'][0]", "self.p = {'a': [nn.Parameter(torch.ones(dim))]}", "plain dict"),
        ("y * self.p", "self.p = torch.ones(dim, requires_grad=True)", "Mixer.p is a plain tensor"),
        ("y * self.p", "self.register_buffer('p', torch.ones(dim).requires_grad_())", "Mixer.p is a plain"),
        ("nn.Linear(8, 8)(y)", "", "weights that it does not own"),
        ("y * self.p", "self.p = nn.Parameter(torch.ones(dim)) * 0.02", "weights that it does not own"),
        ("y.sigmoid().mul_(2)", "", "inplace"),
        ("y.squeeze(0)", "", "input's shape"),
        ("(y, None)", "", "to a tuple"),
        ("y.view(2, 4, 4, 8)", "", "m.py, line 18: RuntimeError"),
        ("self.f(x).softmax(-1)", "", ROWS),
        ("self.f(x) * torch.rand_like(x)", "", ROWS),
        ("F.avg_pool2d(self.f(x), 3, 1, 1)", "", ROWS),
        ("F.scaled_dot_product_attention(x, x, self.f(x))", "", ROWS),
        ("self.f(x).softmax(1)", "", COLUMNS),
        ("self.f(x).cumsum(1)", "", COLUMNS),
        ("torch.fft.fft(torch.fft.fft(self.f(x), dim=-1), dim=1).real", "", COLUMNS),
        ("y * self.p", "self.p = torch.rand(dim)", UNSAVED),
        ("y[..., self.p]", "self.p = np.random.permutation(dim)", UNSAVED),
        ("y * self.p", "self.register_buffer('p', torch.rand(dim), persistent=False)", UNSAVED),
        ("y * vars(self).setdefault('p', torch.rand(8))", "", UNSAVED),
        ("y * self.p if self.training else y", "self.p = torch.rand(dim)", UNSAVED),
        (
            "y + self.m.pop() + (self.m.append(x.mean().item()) or 0) if self.training else y",
            "self.m = [0]",
            UNSAVED,
        ),
        ("y", "self.register_buffer('links', (torch.rand(9999) > 0.5).nonzero())", "cannot load the weights"),
        ("setattr(self, 'n', self.n + self.training) or y * (self.n < 99)", "self.n = 0", "mixer.n changes"),
        ("setattr(Mixer, 'n', Mixer.n + 1) or y", "Mixer.n = 0", "Mixer.n changes"),
        ("SHARED.update(n=SHARED.get('n', 0) + 1) or y", "", "SHARED.n changes"),
        ("y * (self.tick() < 999)", "self.tick = counter()", "mixer.tick.n changes"),
        ("[tick() for _ in 'a'] and y", "", r"tick.defaults.* changes"),
        ("self.clock() or y", "self.clock = Clock()", "mixer.clock.n changes"),
        ("y * (self.n.add_(1) < 99)", "self.register_buffer('n', torch.zeros(()), False)", "mixer.n changes"),
        ("y * (next(self.n) < 99)", "import itertools; self.n = itertools.count()", "mixer.n changes"),
        ("y + 0 * torch.rand(1, generator=self.g)", "self.g = torch.Generator()", "mixer.g changes"),
    ],
)
def test_a_mistake_that_would_void_the_score_is_refused(tried, mixer, forward, init, message):
    with pytest.raises(InputError, match=message):
        tried(mixer(forward, init))


def test_a_stated_layout_lets_rows_stay_apart(tried, mixer, caplog):
    assert tried(mixer("self.f(x.roll(1, 2))", keys='mixer_layout = "nhwc"')).cost.params > 0
    assert not caplog.text


def test_a_channels_first_layer_is_refused_where_the_rows_are_as_many_as_the_channels(tried, mixer):
    model = mixer("self.conv(x)", "self.conv = nn.Conv2d(dim, dim, 3, padding=1)", patch=1)
    source = model.with_name("m.py")
    source.write_text(source.read_text().replace("self.f(x.roll(1, 1))", "x"))
    with pytest.raises(InputError, match='mixer_layout = "nchw"'):
        tried(model)
    assert tried(mixer("y", "assert dim == 8", patch=1)).cost.params > 0


def test_a_counter_in_a_helpers_file_is_refused(tried, mixer, tmp_path):
    (tmp_path / "helper.py").write_text("N = 0\ndef warm():\n    global N\n    N += 1\n    return N < 999")
    with pytest.raises(InputError, match=r"warm\.N changes"):
        tried(mixer("y * self.warm()", "from helper import warm; self.warm = warm"))


@pytest.mark.parametrize(
    ("parameters", "init", "given", "message"),
    [
        ("causal=False", "", "causal = 'False'", "Write false, without quotes"),
        ("order", "", "order = '2'", "Write 2, without quotes"),
        ("version='1'", "", "version = '2'", None),
        ("window=3, **_", "", "windw = 5", "takes 'windw' and ignores it. Did you mean 'window'"),
        ("**more", "more.get('window')", "windw = 5", "ignores it"),
        ("**more", "self.more = more", "window = 5", None),
        ("**more", "self.flag = bool(more['gated'])", "gated = true", None),
    ],
)
def test_an_argument_that_would_not_arrive_as_meant_is_refused(
    tried, mixer, parameters, init, given, message
):
    model = mixer(init=init, keys=f"[mixer_arguments]\n{given}")
    source = model.with_name("m.py")
    source.write_text(source.read_text().replace("layer_index):", f"layer_index, {parameters}):"))
    with pytest.raises(InputError, match=message) if message else nullcontext():
        tried(model)


def test_a_quoted_flag_is_refused_for_timms_networks_too(tried, tmp_path):
    (tmp_path / "vit.toml").write_text('architecture = "test_vit"\n[arguments]\nqkv_bias = "false"')
    with pytest.raises(InputError, match="qkv_bias is the text 'false'"):
        tried(tmp_path / "vit.toml", size=32)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("models.metaformer:Pooling", 'mixer_layout = "nchw"'),
        ("models.metaformer:SepConv", 'mixer_layout = "nchw"'),
        ("models.metaformer:Attention", 'mixer_layout = "nlc"\nmixer_arguments = {head_dim = 4}'),
        ("models.xcit:LPI", 'mixer_layout = "nlc"'),
        (
            "models.focalnet:FocalModulation",
            'mixer_layout = "nchw"\nmixer_arguments = {focal_window = 3, focal_level = 1}',
        ),
        ("models.mambaout:GatedConvBlock", ""),
    ],
)
def test_timms_own_mixers_pass_unchanged(tried, mixer, name, keys):
    model = mixer(keys=keys)
    model.write_text(model.read_text().replace("m.py:Mixer", f"timm.{name}"))
    assert tried(model).own_regularisation == ()


def test_outputs_that_are_no_numbers_are_not_blamed_on_the_layout(tried, mixer):
    assert tried(mixer("y * float('nan')")).cost.params > 0


def test_a_bundled_stage_does_not_hide_that_the_users_rows_never_mix(tried, mixer):
    model = mixer("self.f(x.roll(1, 2))")
    model.write_text(
        'mixer = ["depthwise", "m.py:Mixer"]\n[arguments]\nembed_dim = [4, 8]\ndepth = 1\npatch_size = 2'
    )
    with pytest.raises(InputError, match=ROWS):
        tried(model)


def test_a_grid_of_one_token_is_refused_for_a_users_mixer_and_else_warned_of(tried, mixer, caplog):
    with pytest.raises(InputError, match="one token"):
        tried(mixer(patch=8))
    for name, warns in (("deit_nano", True), ("gfnet_nano", True), ("nomixer_nano", False)):
        tried(name, size=4)
        assert ("one token" in caplog.text) == warns


@pytest.mark.parametrize(
    ("forward", "init", "message"),
    [
        (
            "x.roll(1, 1) * (y > 0)",
            "",
            "144 parameters that get no gradient, yet are counted: mixer.f.weight",
        ),
        ("x.roll(1, 1) * y.round()", "", "no gradient"),
        ("y", "self.spare = nn.Linear(1, 1)", "mixer.spare.weight"),
        ("y", "np.random.seed(0)", "numpy.random.seed"),
        ("y", "random.seed(0)", "with random.seed"),
    ],
)
def test_what_may_be_meant_is_warned_of(tried, mixer, caplog, forward, init, message):
    tried(mixer(forward, init))
    assert message in caplog.text


@pytest.mark.parametrize(
    ("forward", "init"),
    [
        (
            "self.a(t, t, t)[0].reshape(x.shape) + y",
            "self.a = nn.MultiheadAttention(dim, 2, batch_first=True)",
        ),
        ("self.n(y.movedim(3, 1)).movedim(1, 3)", "self.n = nn.BatchNorm2d(dim)"),
        ("self.gain * y", ZERO_GAIN),
        ("self.f(x) + x[:, :1, :1]", ""),
        ("self.fs[0](y)", "self.fs = [self.f, nn.GELU()]"),
        ("self.lazy(y)", "self.lazy = nn.LazyLinear(dim)"),
        ("y * self.fixed", "self.fixed = torch.rand(dim, generator=torch.Generator().manual_seed(0))"),
        ("y * self.fixed", "self.register_buffer('fixed', torch.rand(dim))"),
        ("y", "nn.utils.spectral_norm(self.f)"),
        ("y", "with torch.random.fork_rng():\n    torch.manual_seed(0)"),
        ("y + SHARED['first'] if self.index else SHARED.update(first=y) or y", ""),
        ("self.d(y)", "self.d = nn.Dropout(0)"),
        ("y if self.index else self.f(x.roll(1, 2))", ""),
        ("y * (self.n.add_(self.training) < 99)", "self.register_buffer('n', torch.zeros(()))"),
        ("setattr(self, 'last', y) or y", ""),
        ("y * SHARED.setdefault(len(x), torch.ones(8))", ""),
        ("self.scaled(y)", "self.scaled = lambda z: self.f(z) * (1 + layer_index)"),
        ("y * self.table(8)", "import functools; self.table = functools.cache(lambda n: torch.ones(n))"),
        ("self.f(x).cumsum(1) if self.index else self.f(x).cumsum(2)", ""),
        ("self.f(t).cumsum(1).view_as(x)", ""),
    ],
)
def test_a_sound_mixer_passes_in_silence(tried, mixer, caplog, forward, init):
    assert tried(mixer(forward, init), drop_path=0.5).own_regularisation == ()
    assert not [record for record in caplog.records if ".checks." in record.name]


@pytest.mark.parametrize(
    ("forward", "init", "found"),
    [
        ("self.d(y)", "self.d = nn.Dropout(0.1)", ("dropout 0.1",)),
        ("self.d(y)", "self.d = DropPath(0.001)", ("drop path 0.001",)),
        ("F.dropout(y, 0.2, self.training)", "", ("dropout or other noise",)),
        ("y + y.roll(1, 0) if self.training else y", "", ("mixing across the batch",)),
        ("y + torch.randn_like(y)", "", ("dropout or other noise",)),
        ("y * (random.random() if self.training else 1)", "", ("dropout or other noise",)),
    ],
)
def test_a_mixers_own_regularisation_is_found(tried, mixer, caplog, forward, init, found):
    assert tried(mixer(forward, init), drop_path=0.3).own_regularisation == found
    assert "regularisation of its own" in caplog.text


@pytest.mark.parametrize("name", [*(name for name in bundled("model") if "_nano" in name), "test_resnet"])
def test_the_small_bundled_models_and_batch_norm_pass_in_silence(tried, caplog, name):
    assert tried(name).own_regularisation == ()
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t2t_vit_7", "localvit_t", "vitae_t", "tnt_ti", "test_efficientnet"])
def test_the_baselines_pass_with_only_the_performers_dropout_reported(tried, caplog, name):
    found = tried(name, size=32).own_regularisation
    assert found == (("dropout 0.1",) if name in ("t2t_vit_7", "vitae_t") else ())
    assert caplog.text.count("WARNING") == len(found)


def test_a_refusal_writes_nothing_and_regularisation_reaches_each_result(mixer, tmp_path):
    run = ("run", TINY, "--set", "steps=1", "--out", tmp_path / "out", "--models")
    assert BATCH in refused(*run, mixer("y.roll(1, 0)"))
    assert not (tmp_path / "out").exists()

    for seeds in ("0", "0,1"):
        succeed(*run, mixer("self.d(y)", "self.d = nn.Dropout(0.1)"), "--seeds", seeds)
    assert [result["own_regularisation"] for result in results(tmp_path / "out")] == [["dropout 0.1"]] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="a login node has no GPU")
@pytest.mark.parametrize("needs_it_to_build", [False, True])
def test_a_mixer_that_needs_its_node_is_checked_and_counted_there(
    mixer, tmp_path, monkeypatch, needs_it_to_build
):
    """A variable stands for the GPU that only the job has."""
    needs_gpu, suite = "os.environ['ON_NODE']", tmp_path / "suite.toml"
    suite.write_text(f'extends = "{TINY}"\nmatch = {{macs = "dccnet_nano"}}')

    def submitted(forward, device):
        model = mixer(f"{needs_gpu} and {forward}", needs_gpu if needs_it_to_build else "")
        options = Options(device=device, micro_batch=1)
        planned = plan(load_suite(str(suite), models=[str(model)]), tmp_path, options, ranks=1, command=[])
        (task,) = planned.stages.tasks.values()
        return pickle.loads(pickle.dumps(task))

    with pytest.raises(InputError, match="ON_NODE"):
        submitted("y", "cpu")
    sound, leaky = submitted("F.dropout(y, 0.1, self.training)", "cuda"), submitted("y.roll(1, 0)", "cuda")
    assert sound.cost.uncounted

    monkeypatch.setenv("ON_NODE", "1")
    checked = checked_in_job(sound)
    assert (checked.cost.uncounted, checked.own_regularisation) == ((), ("dropout or other noise",))
    assert checked.cost.macs > 0
    with pytest.raises(InputError, match=BATCH):
        checked_in_job(leaky)
