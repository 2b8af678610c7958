import io
import subprocess
import sys

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image

from dccbench.data.dataset import open_source
from dccbench.data.decode import decode_jpeg
from dccbench.data.framing import CROP_DRAWS, Framing, random_box
from dccbench.data.loader import load
from dccbench.errors import InputError
from tests.data import layouts
from tests.data.layouts import Pictures, encode, picture
from tests.support import needs_shared

CPU = torch.device("cpu")


def split_of(root, contents):
    """In the order given, and not checked on opening."""
    rows = [(f"{index:03}", content) for index, content in enumerate(contents)]
    return open_source(str(layouts.folders(root, Pictures([], rows)))).held_out


def crops_of(split, size, workers=0, min_area=0.08):
    draws = np.random.default_rng(0).random((len(split), CROP_DRAWS["random_resized"]))
    (batch,) = load(split, Framing(size, min_area=min_area), [(np.arange(len(split)), draws)], CPU, workers)
    return batch, draws


def distance_from_pillow(contents, batch, draws):
    distances = []
    for content, pixels, uniform in zip(contents, batch, draws, strict=True):
        image = Image.open(io.BytesIO(content)).convert("RGB")
        crop = image.crop(random_box(*image.size, 0.08, uniform))
        reference = np.asarray(crop.resize(pixels.shape[1:], Image.Resampling.BICUBIC), int)
        distances.append(np.abs(pixels.permute(1, 2, 0).numpy() - reference).mean())
    return distances


def test_training_crops_are_pillows_for_every_kind_of_file(tmp_path):
    image = picture(0, 61, 47)
    whole = encode(image)
    contents = [whole, encode(image, progressive=True), encode(image, subsampling=0), encode(image, "PNG")]
    contents += [encode(image.convert(mode)) for mode in ("L", "CMYK")]
    # Stray bytes before the end marker, as some of ImageNet's files have.
    contents.append(whole[:-2] + bytes(range(1, 30)) + whole[-2:])
    assert max(distance_from_pillow(contents, *crops_of(split_of(tmp_path, contents), 32))) < 0.1


@needs_shared
def test_training_crops_of_real_photographs_are_close_to_pillows(tmp_path):
    contents = [content for _, content in layouts.real_photos()]
    distances = distance_from_pillow(contents, *crops_of(split_of(tmp_path, contents), 224))
    assert np.median(distances) < 0.1
    assert max(distances) < 6  # the few that were decoded at a lower resolution


def test_a_large_jpeg_is_decoded_no_larger_than_the_crop_needs(tmp_path, monkeypatch):
    shapes = []

    def recording(*arguments):
        shapes.append((pixels := decode_jpeg(*arguments)).shape)
        return pixels

    monkeypatch.setattr("dccbench.data.framing.decode_jpeg", recording)
    contents = [encode(picture(0, 1001, 803))]
    assert max(distance_from_pillow(contents, *crops_of(split_of(tmp_path, contents), 16))) < 2
    assert shapes == [(101, 126, 3)]


def test_workers_change_no_bit(tmp_path):
    split = open_source(str(layouts.ilsvrc(tmp_path, layouts.made_up(train=70)))).train
    assert torch.equal(crops_of(split, 12)[0], crops_of(split, 12, workers=2)[0])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_truncated_jpeg_met_in_training_is_named(tmp_path, workers):
    split = split_of(tmp_path, [encode(picture(0)), encode(picture(0, 200, 200))[:-400]])
    with pytest.raises(InputError, match=r"^\S+001/1\.JPEG: cannot be read"):
        crops_of(split, 16, workers)


@pytest.mark.parametrize(
    ("shape", "share", "mode", "interpolation"),
    [
        ((16, 16), 0.875, "center", "bicubic"),
        ((16, 16), 1.15, "center", "bilinear"),
        ((16, 24), 1.0, "squash", "bilinear"),
        ((16, 16), 0.9, "border", "bicubic"),
    ],
)
def test_held_out_images_are_timms(tmp_path, shape, share, mode, interpolation):
    contents, mean = [encode(picture(0, 61, 47)), encode(picture(1, 9, 30).convert("L"))], (0.5, 0.4, 0.3)
    framing = Framing(shape[0], share, None, interpolation, mode, shape[1], mean)
    (batch,) = load(split_of(tmp_path, contents), framing, [(np.arange(2), None)], CPU, 0)
    transform = timm.data.create_transform(
        (3, *shape), crop_pct=share, crop_mode=mode, interpolation=interpolation, mean=mean, normalize=False
    )
    assert torch.equal(
        batch, torch.stack([transform(Image.open(io.BytesIO(c)).convert("RGB")) for c in contents])
    )


ABANDONS_ITS_WORKERS = """
import itertools, multiprocessing, os, signal, numpy, torch
from dccbench.data.framing import Framing
from dccbench.data.loader import load
from dccbench.data.splits import DecodedSplit

split = DecodedSplit(numpy.zeros((4, 8, 8, 3), "uint8"), numpy.zeros(4, int))
requests = itertools.repeat((numpy.arange(4), numpy.zeros((4, 22))))
batches = load(split, Framing(8, min_area=0.5), requests, torch.device("cpu"), 1)
next(batches)
(worker,) = multiprocessing.active_children()
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
    os.kill(worker.pid, number)
print(len(list(itertools.islice(batches, 100))))
"""


@pytest.mark.slow
def test_workers_outlive_signals_but_not_the_trainer():
    done = subprocess.run(
        [sys.executable, "-c", ABANDONS_ITS_WORKERS], capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "100\n", "")
