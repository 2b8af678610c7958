from pathlib import Path

import pytest
import torch
from timm.layers import LayerNorm2d
from timm.models.metaformer import MetaFormer, Pooling

from dccbench.cost.count import add_up, count_parts
from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.models.registry import resolve_model
from dccbench.scaling.request import read_models
from dccbench.spec.model import BUNDLED_MIXERS
from tests.models.undrawn import undrawn

TWO_STAGES = "embed_dim = [16, 32]\ndepth = [1, 2]\npatch_size = 2"
MIXERS = """
from torch import nn

class Local(nn.Identity):
    def __init__(self, dim, window=5):
        super().__init__()
        self.given = dim, window

class Global(nn.Identity):
    def __init__(self, dim, grid, layer_index, **more):
        super().__init__()
        self.given = dim, grid, layer_index, more
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.py").write_text(MIXERS)

    def write(mixer, arguments=TWO_STAGES, mixer_arguments=""):
        file = tmp_path / "mine.toml"
        file.write_text(f"mixer = {mixer!r}\n[mixer_arguments]\n{mixer_arguments}\n[arguments]\n{arguments}")
        return str(file)

    return write


def test_a_pyramid_with_a_convolutional_stem_computes_what_timms_metaformer_does(model):
    sizes = "embed_dim = [8, 12, 16]\ndepth = [1, 2, 1]\npatch_size = 4\nstem = 'conv'"
    ours = create_model(model("pooling", sizes), img_size=(32, 48), num_classes=5).double()
    theirs = MetaFormer(
        num_classes=5,
        depths=(1, 2, 1),
        dims=(8, 12, 16),
        token_mixers=Pooling,
        mlp_act=torch.nn.GELU,
        mlp_bias=True,
        res_scale_init_values=None,
        downsample_norm=None,
        norm_layers=LayerNorm2d,
        use_mlp_head=False,
    ).double()
    with torch.no_grad():
        ours.pos_embed.zero_()  # MetaFormer has none
        own = [each for each in ours.parameters() if each is not ours.pos_embed]
        for parameter, other in zip(own, theirs.parameters(), strict=True):
            other.copy_(parameter.normal_(std=0.3).view_as(other))
    images = torch.randn(2, 3, 32, 48).double()

    (last,) = ours.forward_intermediates(images, 1, intermediates_only=True)
    torch.testing.assert_close(last, theirs.forward_features(images))


@undrawn()
def test_the_gfnet_pyramid_has_gfnet_h_tis_published_counts():
    """Its repository's README lists 15M parameters and 2.0 GFLOPs."""
    with torch.device("meta"):
        cost = add_up(count_parts(create_model("gfnet_pyramid_ti"), "net", 224))
    assert round(cost.params / 1e6) == 15
    assert 2.0e9 <= cost.macs_without_fft < 2.1e9


def test_one_stage_is_the_flat_network_with_its_weights_and_its_runs(model):
    def built(*file):
        torch.manual_seed(0)
        return resolve_model(model(*file), 8).identity(), create_model(model(*file), img_size=8).state_dict()

    flat = built("dcc", "embed_dim = 16\ndepth = 2\npatch_size = 2")
    staged = built(["dcc"], "embed_dim = [16]\ndepth = [2]\npatch_size = 2\nstem = 'patch'")
    assert flat[0] == staged[0]
    torch.testing.assert_close(flat[1], staged[1], rtol=0, atol=0)


@pytest.mark.parametrize("mixer", BUNDLED_MIXERS)
def test_every_bundled_mixer_trains_in_every_stage(model, mixer):
    sizes = "embed_dim = [16, 32, 48]\ndepth = 1\npatch_size = 1\nstem = 'conv'"
    network = create_model(model([mixer] * 3, sizes), img_size=12, num_classes=5)
    network(torch.randn(2, 3, 12, 12)).square().sum().backward()

    shapes = [] if mixer == "no_mixer" else [(12, 12, 16), (6, 6, 32), (3, 3, 48)]
    assert [each.shape for each in network.mixers()] == shapes
    assert all(each.grad.isfinite().all() for each in network.parameters())


def test_each_mixer_of_a_hybrid_gets_the_arguments_that_are_for_it(model):
    file = model(
        ["depthwise", "m.py:Local", "attention", "m.py:Global"],
        "embed_dim = [4, 6, 8, 10]\ndepth = [2, 1, 1, 1]\npatch_size = 1\nmlp_ratio = [1, 2, 3, 4]",
        "window = 3\nheads = 2\nflavour = 1",
    )
    with pytest.raises(InputError, match=r"Local.*flavour"):
        create_model(file, img_size=16)
    file = model(
        ["depthwise", "m.py:Local", "attention", "m.py:Global"],
        "embed_dim = [4, 6, 8, 10]\ndepth = [2, 1, 1, 1]\npatch_size = 1\nmlp_ratio = [1, 2, 3, 4]",
        "window = 3\nheads = 2",
    )
    blocks = create_model(file, img_size=16).blocks
    _, depthwise, local, attention, last = (block.mixer for block in blocks)

    assert (depthwise.conv.kernel_size, local.given, attention.heads) == ((7, 7), (6, 3), 2)
    assert last.given == (10, (2, 2), 4, {})
    assert [block.mlp.fc1.out_features for block in blocks] == [4, 4, 12, 24, 40]


def test_a_bundled_mixers_argument_may_differ_by_stage(model):
    network = create_model(model("attention", mixer_arguments="heads = [1, 2]"), img_size=8)
    assert [block.mixer.heads for block in network.blocks] == [1, 2, 2]


def test_a_users_number_may_differ_by_stage_and_any_other_list_stays_whole(model):
    local = create_model(model("m.py:Local", mixer_arguments="window = [3, 7]"), img_size=8)
    assert [block.mixer.given for block in local.blocks] == [(16, 3), (32, 7), (32, 7)]
    whole = create_model(model("m.py:Global", mixer_arguments="scales = [3, 7]"), img_size=8)
    assert whole.blocks[0].mixer.given[-1] == {"scales": [3, 7]}


def test_each_mixer_of_a_hybrid_may_have_its_own_layout(model):
    def stating(layouts):
        file = Path(model(["m.py:Local", "m.py:Global"]))
        file.write_text(f"mixer_layout = {layouts!r}\n{file.read_text()}")
        return str(file)

    first, second, _ = (block.mixer for block in create_model(stating(["nhwc", "nlc"]), img_size=8).blocks)
    assert (type(first).__name__, second.layout) == ("Local", "nlc")
    identities = [
        resolve_model(stating(each), 8).identity() for each in ("nlc", ["nlc"] * 2, ["nhwc", "nlc"])
    ]
    assert identities[0] == identities[1] != identities[2]
    with pytest.raises(InputError, match="one for each entry"):
        resolve_model(stating(["nlc"] * 3), 8)


def test_a_hybrid_takes_mixers_from_several_files(model, tmp_path):
    for folder, text in (("a", MIXERS), ("b", MIXERS + "# another")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "other.py").write_text(text)
    file = model(["m.py:Local", "a/other.py:Global"])

    assert resolve_model(file, 8).user_code.source.files.keys() == {"m.py", "other.py"}
    assert create_model(file, img_size=8).blocks[2].mixer.given == (32, (2, 2), 2, {})
    beside_its_library = create_model(model(["m.py:Local", "torch.nn.modules.linear:Identity"]), img_size=8)
    assert type(beside_its_library.blocks[2].mixer) is torch.nn.Identity
    with pytest.raises(InputError, match=r"two different files named other\.py"):
        create_model(model(["a/other.py:Local", "b/other.py:Local"]))


@pytest.mark.parametrize(
    ("mixer", "arguments", "message"),
    [
        (["dcc", "attention", "dcc"], TWO_STAGES, "mixer has 3 values, and embed_dim gives 2 stages"),
        (["dcc", "attention"], "patch_size = 2", "mixer has 2 values, and embed_dim gives 1 stage"),
        ("dcc", "embed_dim = 16\ndepth = [1, 1]\npatch_size = 2", "depth has 2 values"),
        ("dcc", "embed_dim = []\npatch_size = 2", "0 stages"),
        ("dcc", "embed_dim = [16, '32']\npatch_size = 2", "whole number"),
        ("dcc", "embed_dim = [16, 16, 16]\npatch_size = 4", "multiple of 16"),
        ("dcc", f"{TWO_STAGES}\nstem = 'convolution'", "'patch' or 'conv'"),
        (["dcc", "atention"], TWO_STAGES, "Did you mean 'attention'"),
        ([], TWO_STAGES, "exactly one"),
    ],
)
def test_a_pyramid_that_cannot_be_built_says_why(model, mixer, arguments, message):
    with pytest.raises(InputError, match=message):
        create_model(model(mixer, arguments), img_size=8)


def test_features_come_from_the_end_of_each_stage():
    network = create_model("gfnet_pyramid_nano", img_size=16, features_only=True)
    assert [each.shape[1:] for each in network(torch.randn(1, 3, 16, 16))] == [(32, 8, 8), (64, 4, 4)]
    assert (network.feature_info.channels(), network.feature_info.reduction()) == ([32, 64], [2, 4])


@pytest.mark.parametrize("mixer", ["global_filter", "dynamic_filter"])
def test_every_stage_is_resized_for_another_image_size(model, tmp_path, mixer):
    small = create_model(model(mixer), img_size=8)
    torch.save(small.state_dict(), tmp_path / "small.pth")
    large = create_model(model(mixer), img_size=16, checkpoint=tmp_path / "small.pth")
    for before, after in zip(small.mixers(), large.mixers(), strict=True):
        assert after.module.complex_weight.shape[0] == 2 * before.shape[0]
        torch.testing.assert_close(after.module.complex_weight[0, 0], before.module.complex_weight[0, 0])


def test_scaling_times_each_mixer_of_a_pyramid(model):
    (alone,) = read_models(model("attention", mixer_arguments="heads = [2, 4]"))
    assert (alone.name, alone.arguments) == ("mine", {"heads": 2})
    bundled, own = read_models(model(["pooling", "m.py:Local"], mixer_arguments="window = 7"))
    assert (bundled.name, bundled.arguments) == ("mine_pooling", {})
    assert (own.name, own.user_code.arguments) == ("mine_Local", {"window": 7})
    for whole in ("deit_ti", "nomixer_ti"):
        with pytest.raises(InputError, match="no mixer that stands alone"):
            read_models(whole)
