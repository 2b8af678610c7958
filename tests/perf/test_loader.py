"""The host's CPU time for one training image, on real JPEGs, beside timm's loader."""

import io
import resource
import statistics
import time

import numpy as np
import pytest
import simplejpeg
import timm.data
import torch
from PIL import Image

from dccbench.data.batches import TrainingBatches
from dccbench.data.dataset import open_dataset
from dccbench.data.draws import draw
from dccbench.data.framing import Framing
from dccbench.data.loader import load
from dccbench.data.pack import pack
from dccbench.spec.suite import load_suite
from tests.data import layouts
from tests.support import needs_shared

pytestmark = needs_shared

COPIES, BATCH, ROUNDS = 16, 64, 5
CPU = torch.device("cpu")
BUDGET = load_suite("imagenet").budget.model_copy(update={"batch_size": BATCH})


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def cpu_s():
    """Of this process, and of the workers that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def median_ms(cases, images):
    """Rounds alternate between the cases, so that a busy spell on the machine falls on all of them."""
    times = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, case in cases.items():
            start = cpu_s()
            assert case() == images
            times[name].append(1000 * (cpu_s() - start) / images)
    print()
    for name, values in times.items():
        print(f"{name:<44}{statistics.median(values):6.2f} ms  ({min(values):.2f} to {max(values):.2f})")
    return {name: statistics.median(values) for name, values in times.items()}


def timms(root, augment):
    """timm's fastest form: its prefetcher takes uint8, and normalises on the device."""
    mixup = timm.data.FastCollateMixup(BUDGET.mixup, BUDGET.cutmix, num_classes=1000)
    loader = timm.data.create_loader(
        timm.data.create_dataset("", str(root), "train"),
        (3, 224, 224),
        BATCH,
        is_training=True,
        interpolation="bicubic",
        auto_augment="rand-m9-mstd0.5-inc1" if augment else None,
        hflip=0.5 * augment,
        color_jitter=None,
        collate_fn=mixup if augment else None,
        num_workers=1,
        persistent_workers=False,
        device=CPU,
    ).loader
    return lambda: sum(len(images) for images, _ in loader)


def ours(root):
    split, framing = open_dataset(str(root)).train, Framing(224, min_area=BUDGET.crop_min_area)

    def epoch():
        draws = (draw(BUDGET, len(split), 0, step) for step in range(len(split) // BATCH))
        return sum(map(len, load(split, framing, ((d.indices, d.crops) for d in draws), CPU, 1)))

    return epoch


def ours_with_no_device(root):
    split = open_dataset(str(root)).train
    batches, steps = TrainingBatches(split, 1000, BUDGET, 0, CPU, 1), range(len(split) // BATCH)
    return lambda: sum(len(batch.inputs) for batch in batches.at_steps(steps, np.arange(BATCH)))


def test_host_time_for_a_training_image(tmp_path):
    photos = layouts.real_photos()
    files = layouts.folders(tmp_path / "files", layouts.Pictures(photos * COPIES, photos))
    for name, short_side in (("pack", None), ("pack256", 256)):
        pack(str(files), tmp_path / name, short_side, 1, lambda done, total: None)
    cases = {
        "timm, original files": timms(files, augment=True),
        "timm, original files, crop only": timms(files, augment=False),
        "dccbench, original files": ours(files),
        "dccbench, pack": ours(tmp_path / "pack"),
        "dccbench, pack at 256 px": ours(tmp_path / "pack256"),
        "dccbench, pack at 256 px, augmented on the CPU": ours_with_no_device(tmp_path / "pack256"),
    }
    whole, crop_only, _, packed, resized, _ = median_ms(cases, len(photos) * COPIES).values()
    print(f"share of timm's time: {packed / whole:.0%} from a pack, {resized / whole:.0%} at 256 px")
    savings = {
        "device": whole - crop_only,
        "decoder and filter": crop_only - packed,
        "resizing": packed - resized,
    }
    for cause, saved in savings.items():
        print(f"saved by {cause}: {saved:.2f} ms, {saved / (whole - resized):.0%} of the saving")
    for name in ("pack", "pack256"):
        print(name, sum(file.stat().st_size for file in (tmp_path / name).iterdir()) // 10**6, "MB")


def test_decoders():
    contents = [content for _, content in layouts.real_photos()]
    decoders = {
        "Pillow": lambda content: Image.open(io.BytesIO(content)).convert("RGB"),
        "simplejpeg": simplejpeg.decode_jpeg,
        "simplejpeg, fast DCT and upsampling": lambda c: simplejpeg.decode_jpeg(
            c, fastdct=True, fastupsample=True
        ),
    }
    try:
        import cv2

        decoders["OpenCV"] = lambda content: cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    except ImportError:
        print("\nOpenCV is not installed.")
    median_ms(
        {name: lambda d=decode: sum(d(c) is not None for c in contents) for name, decode in decoders.items()},
        len(contents),
    )
    assert all(np.array_equal(simplejpeg.decode_jpeg(c), decoders["Pillow"](c)) for c in contents)
