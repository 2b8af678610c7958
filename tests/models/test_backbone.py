import pytest
import timm
import torch

from dccbench.errors import InputError
from dccbench.models import create_model
from tests.models.undrawn import undrawn

COUNTS = {
    "dccnet_ti": 7_708_392,
    "dccnet_ti_r8": 7_905_000,
    "dccnet_ti_r32": 7_610_088,
    "gfnet_ti": 7_511_784,
    "deit_ti": 5_717_416,
}


@pytest.mark.parametrize(("name", "count"), COUNTS.items())
@undrawn()
def test_parameter_counts_through_timm(name, count):
    assert sum(parameter.numel() for parameter in timm.create_model(name).parameters()) == count


@pytest.mark.parametrize(
    "name", ["dccnet_ti", "gfnet_ti", "deit_ti", "dccnet_nano", "gfnet_nano", "deit_nano"]
)
@pytest.mark.parametrize("size", [(28, 28), (48, 80)])
def test_any_size_that_the_patch_divides_and_any_class_count(name, size):
    model = timm.create_model(name, img_size=size, num_classes=7, depth=1)
    assert model(torch.randn(2, 3, *size)).shape == (2, 7)
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, *size)


@pytest.mark.parametrize("name", ["dccnet_ti", "deit_ti", "vit_tiny_patch16_224"])
def test_a_size_that_would_lose_its_edge_is_refused(name):
    with pytest.raises(InputError, match="multiple of 16"):
        create_model(name, img_size=40)


@pytest.mark.parametrize("name", ["dccnet_ti", "gfnet_ti", "deit_ti"])
def test_small_images_get_small_patches(name):
    assert create_model(name, img_size=32, depth=1).patch_embed.num_patches == 64


@pytest.mark.parametrize(
    ("name", "arguments", "residuals"),
    [
        ("dccnet_nano", {}, 2),
        ("dccnet_nano", {"residuals": 1}, 1),
        ("gfnet_nano", {}, 1),
        ("gfnet_nano", {"residuals": 2}, 2),
    ],
)
def test_a_block_has_the_stated_residuals(name, arguments, residuals):
    block = create_model(name, img_size=8, **arguments).blocks[0]
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x = torch.randn(2, 2, 2, 64)
    mixed = block.mixer(block.norm1(x))
    expected = (
        x + block.mlp(block.norm2(mixed)) if residuals == 1 else x + mixed + block.mlp(block.norm2(x + mixed))
    )
    torch.testing.assert_close(block(x), expected)


def test_the_gate_and_squeeze_reach_every_mixer():
    model = create_model("dccnet_nano", img_size=8, gate="one_plus_alpha", squeeze="spatial")
    assert {(block.mixer.gate, block.mixer.squeeze) for block in model.blocks} == {
        ("one_plus_alpha", "spatial")
    }


def test_there_are_no_pretrained_weights_to_pretend_with():
    with pytest.raises(InputError, match="no pretrained weights"):
        timm.create_model("dccnet_ti", pretrained=True)


def test_a_hook_on_the_blocks_fires():
    model, seen = create_model("dccnet_nano", img_size=8, depth=1), []
    model.blocks.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    model(torch.zeros(1, 3, 8, 8))
    assert seen == [(1, 2, 2, 64)]
