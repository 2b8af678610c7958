"""The batched augmentation against timm's and Pillow's operations, on real photographs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from timm.data import auto_augment

from dccbench.data.augment import Augmenter
from dccbench.data.draws import Mix, draw
from dccbench.data.randaugment import OPERATIONS, SKIP, apply_operations
from dccbench.spec.budget import Budget

FILL = (124, 116, 104)
WARPS = ("Rotate", "Shear", "Translate")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def photos():
    """Eight 48 px views of scikit-learn's two photographs, and a blank image."""
    views = [
        np.asarray(Image.fromarray(photo[top : top + 200, left : left + 200]).resize((48, 48)))
        for photo in load_sample_images().images
        for top in (0, 200)
        for left in (100, 300)
    ]
    return np.stack([*views, np.full((48, 48, 3), 77, np.uint8)])


def as_batch(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()


def applied(pixels, operations, levels):
    fill = torch.tensor(FILL, dtype=torch.float32).view(3, 1, 1)
    return (
        apply_operations(as_batch(pixels), np.array(operations), np.array(levels), fill)
        .permute(0, 2, 3, 1)
        .numpy()
    )


def test_the_operations_are_those_of_timms_policy():
    policy = auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", {})
    assert sorted(OPERATIONS) == sorted(operation.name for operation in policy.ops)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("level", [0.87, -0.87, 1.0, -0.33, 0.0])
def test_each_operation_matches_timm(photos, monkeypatch, name, level):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: value if level > 0 else -value)
    settings = {"img_mean": FILL, "interpolation": Image.Resampling.BICUBIC}
    reference = auto_augment.AugmentOp(name, prob=1, magnitude=10 * abs(level), hparams=settings)
    expected = np.stack([np.asarray(reference(Image.fromarray(photo))) for photo in photos]).astype(int)

    error = abs(applied(photos, [OPERATIONS.index(name)] * len(photos), [level] * len(photos)) - expected)

    # torch's bicubic kernel is a little softer than Pillow's. A misplaced pixel would be far beyond this.
    largest, mean = (20, 1.2) if name.startswith(WARPS) else (1, 0.1)
    assert error.max() <= largest
    assert error.mean() <= mean


def test_each_image_gets_its_own_operation(photos):
    rng = np.random.default_rng(0)
    pixels = photos[rng.integers(len(photos), size=48)]
    operations, levels = rng.permutation(np.arange(48) % 16 + SKIP), rng.uniform(-1, 1, 48)

    together = applied(pixels, operations, levels)

    for index in range(48):
        alone = applied(pixels[index : index + 1], [operations[index]], [levels[index]])
        assert np.array_equal(together[index], alone[0])
    assert np.array_equal(together[operations == SKIP], pixels[operations == SKIP])


def augmented(photos, mix=None, **settings):
    """Return pixels on the scale 0 to 255, targets over 100 classes, and the draws."""
    plain = {"mean": (0.0, 0.0, 0.0), "std": (1 / 255,) * 3}
    budget = Budget(image_size=48, batch_size=len(photos), steps=1, lr=1, **plain | settings)
    draws = draw(budget, len(photos), seed=0, step=0)
    draws = replace(draws, mix=mix or draws.mix)
    images = as_batch(photos)
    [(inputs, targets)] = Augmenter(budget, 100, CPU)(images, torch.arange(len(photos)), [draws])
    assert torch.equal(images, as_batch(photos)), "the caller's images were edited"
    return inputs.permute(0, 2, 3, 1).numpy(), targets, draws


def test_padded_crops_and_flips_match_pillow(photos):
    pixels, _, draws = augmented(photos, crop="pad", crop_padding=4, flip=0.5)

    assert 0 < draws.flips.sum() < len(photos)
    for photo, got, (top, left), flip in zip(
        photos, pixels, (draws.crops * 9).astype(int), draws.flips, strict=True
    ):
        expected = ImageOps.expand(Image.fromarray(photo), 4).crop((left, top, left + 48, top + 48))
        assert np.array_equal(got, ImageOps.mirror(expected) if flip else expected)


def test_normalisation_uses_the_budgets_mean_and_std(photos):
    mean, std = (0.1, 0.5, 0.7), (0.2, 0.3, 0.4)
    np.testing.assert_allclose(
        augmented(photos, mean=mean, std=std)[0], (photos / 255 - mean) / std, atol=1e-5
    )


def test_mixup_blends_mirrored_pairs_of_an_odd_batch_and_smooths_labels(photos):
    pixels, targets, _ = augmented(photos, Mix(0.3), label_smoothing=0.1)

    np.testing.assert_allclose(pixels, 0.3 * photos + 0.7 * photos[::-1], atol=1e-3)
    expected = torch.full((100,), 0.001)
    expected[0] += 0.9 * 0.3
    expected[8] += 0.9 * 0.7
    torch.testing.assert_close(targets[0], expected)
    assert targets[4, 4] == pytest.approx(0.901)


def test_cutmix_pastes_the_partners_box(photos):
    pixels, targets, _ = augmented(photos, Mix(0.75, (0, 12, 0, 48)))

    assert np.array_equal(pixels[:, :12], photos[::-1, :12])
    assert np.array_equal(pixels[:, 12:], photos[:, 12:])
    assert targets[0, [0, 8]].tolist() == [0.75, 0.25]
