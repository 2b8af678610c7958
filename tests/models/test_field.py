import numpy as np
import pytest
import timm.layers
import torch
from timm.models.convnext import ConvNeXtBlock
from timm.models.metaformer import Pooling
from timm.models.mlp_mixer import MixerBlock

from dccbench.cost.count import profile_model
from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.models.mixers.registry import MIXERS, build_mixer
from dccbench.models.registry import resolve_model
from dccbench.spec.model import BUNDLED_MIXERS

FIELD = [
    "attention",
    "linear_attention",
    "pooling",
    "depthwise",
    "token_mlp",
    "fnet",
    "afno",
    "dynamic_filter",
]
DIM = 12


@pytest.fixture(params=[(4, 6), (3, 5), (9, 4)], ids=str)
def x(request):
    torch.manual_seed(0)
    return torch.randn(2, *request.param, DIM, dtype=torch.float64)


def mixer_for(name, x):
    mixer = build_mixer(resolve_model(f"{name}_nano", 32), DIM, x.shape[1:3]).double().requires_grad_(False)
    for parameter in mixer.parameters():
        parameter.normal_(std=0.3)
    return mixer


def with_weights_of(ours, theirs):
    theirs.double().load_state_dict(ours.state_dict())
    return theirs


def test_attention_is_timms(x):
    ours = mixer_for("attention", x)
    theirs = with_weights_of(ours, timm.layers.Attention(DIM, num_heads=4, qkv_bias=True))
    theirs.fused_attn = False
    torch.testing.assert_close(ours(x).flatten(1, 2), theirs(x.flatten(1, 2)))


def test_linear_attention_is_the_normalised_matrix_of_similarities(x):
    ours = mixer_for("linear_attention", x)
    query, key, value = ours.qkv(x.flatten(1, 2)).unflatten(-1, (3, 4, -1)).unbind(2)
    similar = torch.einsum("bihd,bjhd->bhij", *(torch.where(t > 0, t + 1, t.exp()) for t in (query, key)))
    mixed = torch.einsum("bhij,bjhd->bihd", similar / similar.sum(-1, keepdim=True), value)
    torch.testing.assert_close(ours(x), ours.proj(mixed.reshape(x.shape)), atol=1e-5, rtol=0)


def test_pooling_is_poolformers(x):
    torch.testing.assert_close(mixer_for("pooling", x)(x), Pooling()(x.movedim(3, 1)).movedim(1, 3))


def test_depthwise_is_convnexts(x):
    ours = mixer_for("depthwise", x)
    theirs = with_weights_of(ours.conv, ConvNeXtBlock(DIM).conv_dw)
    torch.testing.assert_close(ours(x), theirs(x.movedim(3, 1)).movedim(1, 3))


def test_the_token_mlp_is_mlp_mixers(x):
    ours, tokens = mixer_for("token_mlp", x), x.flatten(1, 2)
    block = MixerBlock(DIM, tokens.shape[1], norm_layer=lambda *_, **__: torch.nn.Identity()).double()
    with_weights_of(ours.mlp, block.mlp_tokens)
    block.mlp_channels.register_forward_hook(lambda module, given, y: 0 * y)
    torch.testing.assert_close(tokens + ours(x).flatten(1, 2), block(tokens))


def test_fnet_is_the_real_part_of_two_dft_matrices(x):
    def dft(n):
        return np.exp(-2j * np.pi * np.outer(range(n), range(n)) / n) / np.sqrt(n)

    tokens = x.flatten(1, 2).numpy()
    expected = (dft(tokens.shape[1]) @ tokens @ dft(DIM)).real
    np.testing.assert_allclose(mixer_for("fnet", x)(x).flatten(1, 2), expected, atol=1e-12)


def test_afno_is_a_block_diagonal_complex_mlp_on_the_spectrum(x):
    ours = mixer_for("afno", x)
    z = np.fft.rfft2(x.numpy(), axes=(1, 2), norm="ortho")
    for layer, activate in (
        (ours.first, lambda part: part.clip(min=0)),
        (ours.second, lambda part: np.sign(part) * (abs(part) - 0.01).clip(min=0)),
    ):
        z = z @ torch.block_diag(*torch.view_as_complex(layer.weight)).numpy()
        z = z + torch.view_as_complex(layer.bias).numpy()
        z = activate(z.real) + 1j * activate(z.imag)
    expected = x.numpy() + np.fft.irfft2(z, s=x.shape[1:3], axes=(1, 2), norm="ortho")
    np.testing.assert_allclose(ours(x), expected, atol=1e-12)


def test_the_dynamic_filter_is_a_softmax_mix_of_shared_filters_between_two_linear_layers(x):
    def star_relu(layer, values):
        return layer.scale.item() * values.clip(min=0) ** 2 + layer.bias.item()

    def linear(layer, values):
        assert layer.bias is None
        return values @ layer.weight.numpy().T

    ours, tokens = mixer_for("dynamic_filter", x), x.numpy()
    hidden = star_relu(ours.router.act, linear(ours.router.fc1, tokens.mean(axis=(1, 2))))
    odds = np.exp(linear(ours.router.fc2, hidden)).reshape(2, 4, 2 * DIM)
    spectrum = np.fft.fft2(star_relu(ours.expand[1], linear(ours.expand[0], tokens)), axes=(1, 2))
    filtered = sum(
        np.fft.irfft2(spectrum[:, :, : shared.shape[1]] * shared[..., None], s=x.shape[1:3], axes=(1, 2))
        * (odds[:, index] / odds.sum(axis=1))[:, None, None]
        for index, shared in enumerate(torch.view_as_complex(ours.complex_weight).movedim(2, 0).numpy())
    )
    assert hidden.shape == (2, DIM // 4)
    np.testing.assert_allclose(ours(x), linear(ours.project, filtered), atol=1e-12)


@pytest.mark.parametrize("name", FIELD)
def test_each_takes_any_fourth_width_and_half_precision(name):
    model = create_model(f"{name}_nano", img_size=12, embed_dim=20, depth=1, num_classes=3)
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.randn(2, 3, 12, 12)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    tokens = torch.randn(2, 3, 3, 20, dtype=torch.bfloat16)
    assert model.blocks[0].mixer.bfloat16()(tokens).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "macs"),
    [
        ("attention", 4 * 16 * 8**2 + 2 * 16**2 * 8),
        ("linear_attention", 4 * 16 * 8**2 + 2 * 16 * 8 * 2 + 16 * 8),
        ("depthwise", 16 * 8 * 49),
        ("token_mlp", 2 * 8 * 16 * 4),
        ("fnet", 0),
        ("afno", 2 * 4 * (4 * 3) * 8 * 2),
        ("dynamic_filter", 2 * 16 * 8 * 16 + (8 * 2 + 2 * 4 * 16) + 2 * (4 * 3) * 4 * 16),
    ],
)
def test_each_is_counted_as_its_formula_says(name, macs):
    spec = resolve_model(f"{name}_nano", 16)
    small = spec.model_copy(update={"arguments": spec.arguments | {"embed_dim": 8, "depth": 1}})
    norm = 5 * 16 * 8
    assert profile_model(small, 16, 10).parts["mixer"].macs_without_fft == norm + macs


@pytest.mark.parametrize(("size", "image_size"), [("nano", 32), ("ti", 32), ("ti", 224)])
def test_the_field_differs_from_dccnet_in_its_mixer_alone(size, image_size):
    backbone = resolve_model(f"dccnet_{size}", image_size).arguments
    del backbone["reduction"]
    assert all(resolve_model(f"{name}_{size}", image_size).arguments == backbone for name in FIELD)


def test_a_model_file_names_any_bundled_mixer(tmp_path):
    assert {*BUNDLED_MIXERS.values()} == MIXERS.keys()
    file = tmp_path / "mine.toml"
    for name, architecture in BUNDLED_MIXERS.items():
        file.write_text(f'mixer = "{name}"\n[arguments]\nembed_dim = 16\ndepth = 1')
        (block,) = create_model(file, img_size=32).blocks
        assert (type(block.mixer), block.residuals) == (type(MIXERS[architecture](16, (2, 2))), 2)

    file.write_text('mixer = "attention"\n[mixer_arguments]\nheads = 3')
    assert build_mixer(resolve_model(str(file), 32), 6, (2, 2)).heads == 3
    with pytest.raises(InputError, match="heads must divide the width, 256"):
        create_model(file)
    file.write_text('mixer = "atention"')
    with pytest.raises(InputError, match="Did you mean 'attention'"):
        create_model(file)
