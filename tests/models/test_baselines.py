"""The eight baselines beside GFNet and DeiT: their size, the inputs they take, and that they train."""

import math
from functools import cache

import pytest
import timm
import torch
from timm.layers import DropPath
from torch import nn
from torch.nn import functional as F

from dccbench.errors import InputError
from dccbench.models import create_model, registry
from dccbench.models.baselines.performer import Performer
from tests.models.undrawn import undrawn

PARAMETERS = {
    "t2t_vit_7": 4_310_222,
    "gmlp_ti": 5_867_328,
    "pit_ti": 4_847_272,
    "tnt_ti": 6_076_408,
    "localvit_t": 5_908_696,
    "vitae_t": 4_886_888,
    "pvt_t": 13_229_288,
    "swin_t": 28_288_354,
}
FROZEN = {"t2t_vit_7": 4_310_222 - 4_255_694, "vitae_t": 4_886_888 - 4_882_792}
WRITTEN_HERE = ["t2t_vit_7", "localvit_t", "vitae_t", "pvt_t"]


# Smaller networks that still have every kind of block.
SMALL = {
    **{name: {"depth": 2} for name in ("t2t_vit_7", "tnt_ti", "localvit_t", "vitae_t")},
    "gmlp_ti": {},
    "pit_ti": {"depth": [1, 1, 1]},
    "pvt_t": {"stage_depth": 1},
    "swin_t": {"embed_dim": 24},
}


@cache
@undrawn()
def outline(name, **arguments):
    """Build without storage."""
    with torch.device("meta"):
        return create_model(name, **arguments)


def count(parameters):
    return sum(parameter.numel() for parameter in parameters)


def drop_path_rates(model):
    return [module.drop_prob for module in model.modules() if isinstance(module, DropPath)]


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_count_equals_the_official_networks(name):
    model = outline(name)
    assert count(model.parameters()) == PARAMETERS[name]
    assert count(p for p in model.parameters() if not p.requires_grad) == FROZEN.get(name, 0)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [("pvt_t", {}, 12_502_820), ("pvt_t", {"table_size": 224}, 15_775_268), ("swin_t", {}, 27_575_374)],
)
def test_parameter_count_of_the_32_px_forms(name, arguments, expected):
    assert count(outline(name, img_size=32, num_classes=100, **arguments).parameters()) == expected


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("name", PARAMETERS)
def test_a_gradient_step_reaches_every_weight_and_lowers_the_loss(name, size):
    torch.manual_seed(0)
    model = create_model(name, img_size=size, num_classes=7, **SMALL[name])
    images, labels = torch.randn(2, 3, size, size), torch.tensor([1, 5])

    def loss():
        torch.manual_seed(1)  # The performers' dropout must be the same before and after.
        return F.cross_entropy(model(images), labels)

    before = loss()
    before.backward()
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    assert [key for key, p in trained.items() if p.grad is None or not p.grad.isfinite().all()] == []
    nn.utils.clip_grad_norm_(trained.values(), 1.0)
    torch.optim.SGD(trained.values(), lr=1e-3).step()
    with torch.no_grad():
        assert loss() < before


@pytest.mark.parametrize("name", WRITTEN_HERE)
def test_oblong_images_under_autocast_stay_near_fp32(name):
    torch.manual_seed(0)
    model = create_model(name, img_size=(32, 64), num_classes=7, **SMALL[name]).eval()
    images = torch.randn(1, 3, 32, 64)
    with torch.no_grad():
        expected = model(images)
        for dtype, tolerance in ((torch.bfloat16, 0.05), (torch.float16, 0.01)):
            with torch.autocast("cpu", dtype=dtype):
                logits = model(images)
            assert logits.dtype == dtype
            assert (logits.float() - expected).norm() < tolerance * expected.norm()


def test_performer_survives_features_that_overflow_fp16():
    torch.manual_seed(0)
    unit = Performer(8).eval()
    tokens = torch.randn(1, 5, 8)
    with torch.no_grad():
        # Keys and queries that lie on a random direction give the largest feature, e^16.
        unit.kqv.weight[:128] = 0
        unit.kqv.bias[:128] = unit.directions[0].repeat(2)
        with torch.autocast("cpu", dtype=torch.float16):
            half = unit(tokens)
        torch.testing.assert_close(half.float(), unit(tokens), atol=5e-3, rtol=5e-3)


def test_performer_directions_are_orthogonal_and_of_one_length():
    directions = Performer(8).directions
    torch.testing.assert_close(directions @ directions.t(), 32 * torch.eye(32), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", WRITTEN_HERE)
def test_forward_reads_no_value_back_to_the_host(name):
    # Meta tensors hold no values, so `.item()` or a branch on one would raise. They have no autocast either.
    model = outline(name, img_size=64, num_classes=7, **SMALL[name])
    with pytest.MonkeyPatch.context() as patch:
        autocast = torch.autocast
        patch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))
        assert model(torch.empty(2, 3, 64, 64, device="meta")).shape == (2, 7)


@pytest.mark.parametrize("name", PARAMETERS)
def test_drop_path_is_the_callers_alone(name):
    assert not any(drop_path_rates(outline(name)))
    assert max(drop_path_rates(outline(name, drop_path_rate=0.2))) == pytest.approx(0.2)


@pytest.mark.parametrize("name", [name for name in PARAMETERS if name not in ("gmlp_ti", "vitae_t")])
def test_position_tables_and_class_tokens_escape_weight_decay(name):
    model = outline(name)
    # Any matrix that is not a layer's weight is a table or a token.
    tables = {
        key
        for key, p in model.named_parameters()
        if p.ndim > 1 and not key.endswith((".weight", ".directions"))
    }
    assert tables
    assert model.no_weight_decay() == tables


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_size_that_would_lose_its_edge_is_refused(name):
    with pytest.raises(InputError, match=rf"model {name}: .* 66\. Use an image_size"):
        outline(name, img_size=66)


def test_pit_takes_any_size_that_its_overlapping_patches_cover():
    assert create_model("pit_ti", img_size=40, num_classes=3)(torch.randn(1, 3, 40, 40)).shape == (1, 3)
    with pytest.raises(InputError, match="such as 48"):
        outline("pit_ti", img_size=44)


def test_images_of_another_size_are_refused():
    with pytest.raises(ValueError, match=r"built for images of size \(32, 32\), not \(34, 34\)"):
        create_model("vitae_t", img_size=32, depth=1)(torch.randn(1, 3, 34, 34))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("t2t_vit_7", {"depth": 0}, "depth must be a whole number above 0"),
        ("vitae_t", {"dept": 3}, "Did you mean 'depth'"),
        ("dccnet_nano", {"embed_dims": 8}, "no argument 'embed_dims'. Did you mean 'embed_dim'"),
        ("gfnet_nano", {"gate": "alpha"}, "gfnet has no argument 'gate'"),
        ("deit_nano", {"num_head": 2}, "no argument 'num_head'. Did you mean 'num_heads'"),
        ("test_resnet", {"stem_widt": 8}, "no argument 'stem_widt'. Did you mean 'stem_width'"),
        ("densenet121", {"drop_path_rate": 0.1}, "densenet121 has no drop path"),
        ("pvt_t", {"table_size": 100}, "table_size must be a multiple of 32"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, message):
    with pytest.raises(InputError, match=message):
        outline(name, **arguments)


def test_t2t_table_holds_sines_and_cosines_from_the_class_token_on():
    table = create_model("t2t_vit_7", img_size=32, depth=1).pos_embed[0]
    for position, pair in ((0, 0), (3, 0), (4, 17)):
        angle = position / 10000 ** (2 * pair / 256)
        expected = [math.sin(angle), math.cos(angle)]
        assert table[position, 2 * pair : 2 * pair + 2].tolist() == pytest.approx(expected, abs=1e-6)


def test_t2t_attention_scale_acts_as_scaled_queries():
    torch.manual_seed(0)
    scaled = create_model("t2t_vit_7", img_size=32, depth=1, attention_scale=256**-0.5).eval()
    plain = create_model("t2t_vit_7", img_size=32, depth=1).eval()
    plain.load_state_dict(scaled.state_dict())
    images = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        assert not torch.allclose(scaled(images), plain(images), atol=1e-5)
        plain.blocks[0].attn.qkv.weight[:256] *= 256**-0.5 / 64**-0.5
        torch.testing.assert_close(scaled(images), plain(images))


def test_reading_a_timm_networks_signature_leaves_the_seeded_weights_alone():
    registry._timm_keywords.cache_clear()
    torch.manual_seed(0)
    ours = create_model("test_efficientnet", img_size=32)
    torch.manual_seed(0)
    torch.testing.assert_close(
        ours.state_dict(), timm.create_model("test_efficientnet").state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("dccnet_ti", "pos_embed patch_embed.proj.weight", "head.bias"),
        ("localvit_t", "cls_token pos_embed head.weight", "norm.bias"),
        ("t2t_vit_7", "cls_token pos_embed head.weight", "norm.bias"),
        ("pvt_t", "head.weight", "norm.bias"),
        ("vitae_t", "head.weight", "blocks.6.mlp.fc2.bias"),
    ],
)
def test_the_head_keeps_the_place_by_which_checkpoints_index_the_optimisers_state(name, first, last):
    keys = [key for key, _ in outline(name).named_parameters()]
    assert (keys[: len(first.split())], keys[-1]) == (first.split(), last)


def test_timm_builds_a_baseline_by_name():
    model = timm.create_model("localvit_t", img_size=32, num_classes=3, depth=1)
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 3)


@pytest.mark.parametrize(("name", "size"), [("resnet18", 64), ("poolformer_s12", 64), ("pvt_v2_b0", 32)])
def test_a_timm_name_builds_though_it_takes_no_size_or_has_overlapping_patches(name, size):
    model = outline(name, img_size=size, num_classes=7)
    assert model(torch.empty(2, 3, size, size, device="meta")).shape == (2, 7)
