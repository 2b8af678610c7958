"""Our backbone beside timm's own ViT, in what tools built on timm call, and under `torch.export`."""

import io

import pytest
import timm
import torch
from safetensors.torch import save_file

from dccbench.errors import InputError
from dccbench.models import create_model
from tests.kernels.twin import kept_bytes
from tests.support import ROOT

SHAPE = {"img_size": (8, 12), "patch_size": 4, "embed_dim": 12, "depth": 4, "num_classes": 3}


def pair(create=timm.create_model, **arguments):
    """With no class token, the ViT has the same tokens as ours."""
    vit = timm.create_model(
        "vit_tiny_patch16_224", class_token=False, global_pool="avg", fc_norm=False, **SHAPE, **arguments
    )
    return create("dccnet_nano", gate="one_plus_alpha", **SHAPE, **arguments), vit


def shapes(outputs):
    if torch.is_tensor(outputs):
        return outputs.shape, outputs.ndim == 4 and outputs.is_contiguous()
    return type(outputs)(map(shapes, outputs))


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(2, 3, 8, 12)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"indices": 2, "norm": True},
        {"indices": [-1, 0], "output_fmt": "NLC"},
        {"indices": (1,), "stop_early": True},
        {"indices": 1, "intermediates_only": True},
    ],
    ids=str,
)
def test_intermediates_are_those_that_a_vit_gives(images, options):
    """With the ViT's blocks and weights inside our backbone, even the values must agree."""
    ours, vit = pair()
    ours.patch_embed.load_state_dict(vit.patch_embed.state_dict())
    ours.pos_embed = vit.pos_embed
    for block, theirs in zip(ours.blocks, vit.blocks, strict=True):
        block.forward = lambda x, theirs=theirs: theirs(x.flatten(1, 2)).view(x.shape)

    given, expected = (model.forward_intermediates(images, **options) for model in (ours, vit))

    assert shapes(given) == shapes(expected)
    torch.testing.assert_close(given, expected)


def test_the_final_tokens_are_forward_features(images):
    ours, _ = pair()
    assert torch.equal(ours.forward_intermediates(images)[0], ours.forward_features(images))
    with pytest.raises(ValueError, match="output_fmt"):
        ours.forward_intermediates(images, output_fmt="NHWC")
    for indices in (0, 5, [], [4], [-5]):
        with pytest.raises(ValueError, match="among 4 blocks"):
            ours.forward_intermediates(images, indices)


@pytest.mark.parametrize("create", [timm.create_model, create_model], ids=["timm", "dccbench"])
@pytest.mark.parametrize(
    "chosen", [{}, {"out_indices": (0, 2)}, {"out_indices": (-3,)}, {"out_indices": 2}], ids=str
)
def test_features_only_describes_and_gives_what_a_vit_does(images, create, chosen):
    ours, vit = pair(create, features_only=True, **chosen)

    assert type(ours) is type(vit)
    assert ours.feature_info.get_dicts() == vit.feature_info.get_dicts()
    assert len(ours.model.blocks) == len(vit.model.blocks)
    assert shapes(ours(images)) == shapes(vit(images))
    # DDP refuses a parameter that gets no gradient.
    ours(images)[-1].sum().backward()
    assert all(parameter.grad is not None for parameter in ours.parameters())


@pytest.mark.parametrize("create", [timm.create_model, create_model], ids=["timm", "dccbench"])
def test_features_come_from_a_classifiers_checkpoint(images, create, tmp_path):
    whole = create("gfnet_nano", features_only=False, **SHAPE)
    save_file(whole.state_dict(), tmp_path / "whole.safetensors")

    cut = create(
        "gfnet_nano", features_only=True, out_indices=[1], checkpoint=tmp_path / "whole.safetensors", **SHAPE
    )

    assert torch.equal(cut(images)[0], whole.forward_intermediates(images)[1][1])


def test_a_users_mixer_has_features_and_a_baseline_says_that_it_has_none(images):
    own = create_model(ROOT / "docs/example/pool_nano.toml", features_only=True, **SHAPE | {"depth": 2})
    assert [tuple(y.shape) for y in own(images)] == [(2, 12, 2, 3)] * 2
    with pytest.raises(InputError, match="no argument 'features_only'"):
        create_model("vitae_t", features_only=True)


@pytest.mark.parametrize("method", ["forward", "forward_intermediates"])
def test_checkpointing_keeps_less_and_gives_the_same_gradients(images, method):
    def outcome(model):
        def call(x):
            torch.manual_seed(1)
            return model(x) if method == "forward" else model.forward_intermediates(x)[0]

        gradients = torch.autograd.grad(call(images).square().sum(), list(model.blocks.parameters()))
        return gradients, kept_bytes(call, images, model)

    for model in pair(drop_path_rate=0.5):
        gradients, kept = outcome(model)
        model.set_grad_checkpointing()
        recomputed, kept_less = outcome(model)
        model.set_grad_checkpointing(False)

        torch.testing.assert_close(recomputed, gradients, rtol=0, atol=0)
        assert kept_less < kept / 3
        assert outcome(model)[1] == kept


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("dccnet_nano", 8), ("gfnet_nano", 68)], ids=["matmul", "fft"])
def test_an_exported_model_is_saved_and_loaded_and_takes_any_batch(name, size):
    torch.manual_seed(0)
    model = create_model(name, **SHAPE | {"img_size": size, "depth": 1}).eval()
    for weight in model.blocks[0].mixer.parameters():
        torch.nn.init.normal_(weight)
    example, file = torch.randn(2, 3, size, size), io.BytesIO()

    program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()

    assert "torch.ops.dccbench" not in loaded.code
    for batch in (1, 5):
        images = torch.randn(batch, 3, size, size)
        torch.testing.assert_close(loaded(images), model(images))
