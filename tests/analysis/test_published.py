from unittest import mock

import pytest
import timm
import torch

from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.models.registry import resolve_model
from dccbench.models.weights import published
from dccbench.models.weights.published import fetch_published
from tests.support import refused


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(published, "hf_hub_download", mock.Mock(side_effect=ConnectionError("no network")))
    monkeypatch.setattr(published, "try_to_load_from_cache", mock.Mock(return_value=None))


@pytest.mark.slow
def test_the_file_holds_timms_weights_and_is_found_again_with_no_network(monkeypatch):
    try:
        weights = fetch_published(resolve_model("deit_ti", 224))
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"needs a download: {error}")
    theirs = timm.create_model(weights.name, pretrained=True).state_dict()
    monkeypatch.delattr(published, "hf_hub_download")

    assert fetch_published(resolve_model("deit_tiny_patch16_224", 224)) == weights
    assert (weights.name, weights.mean[0], weights.std[0]) == ("deit_tiny_patch16_224.fb_in1k", 0.485, 0.229)
    torch.testing.assert_close(create_model("deit_ti", checkpoint=weights.path).state_dict(), theirs)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        pytest.param("swin_t", "swin_tiny_patch4_window7_224.ms_in1k", marks=pytest.mark.slow),
        ("pit_ti", "pit_ti_224.in1k"),
        ("convnext_tiny", "convnext_tiny.fb_in1k"),
        ("convnext_tiny.fb_in22k", "convnext_tiny.fb_in22k"),
        ("vit_tiny_patch16_224", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    ],
)
def test_weights_from_imagenet_1k_alone_are_preferred(model, name, offline):
    with pytest.raises(InputError, match=f"^{name} could not be fetched"):
        fetch_published(resolve_model(model, 224))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        pytest.param("tnt_ti", "another network's weights", marks=pytest.mark.slow),
        ("gmlp_ti", "no pretrained weights"),
        ("dccnet_ti", "no pretrained weights"),
        ("resnet18.a1_in2k", "no weights with this tag"),
        ("vit_small_patch14_dinov2", "no ImageNet head"),
        ("convnext_tiny", "convnext_tiny.in12k_ft_in1k could not be fetched"),
    ],
)
def test_eval_says_why_it_has_no_weights(name, message, offline):
    assert message in refused("eval", name, "--pretrained", "--data", "digits")


def test_an_argument_that_changes_no_shape_makes_another_network(tmp_path, offline):
    file = tmp_path / "heads.toml"
    file.write_text('architecture = "test_vit"\narguments.num_heads = 4')
    assert "another network's weights" in refused("eval", file, "--pretrained", "--data", "digits")
