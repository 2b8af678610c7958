"""A training step and a CIFAR-100 epoch, beside plain PyTorch and timm's loader.

A CPU takes small batches and a few steps. Set DATA to CIFAR-100's folder, unless ../shared has it.
"""

import itertools
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm.data
import torch

from dccbench.data.batches import TrainingBatches
from dccbench.data.dataset import open_dataset
from dccbench.data.fingerprint import BatchFingerprint
from dccbench.kernels.linear import OneDnnLinear, use_onednn
from dccbench.models import create_model
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.spec.options import Options
from dccbench.spec.suite import load_suite
from dccbench.training.graph import WARM_UP_STEPS
from dccbench.training.setup import choose, unfuse_attention
from dccbench.training.step import Stepper
from tests.perf.plain import plain_step
from tests.perf.race import DEVICE, ON_GPU, PRECISION, report
from tests.support import SHARED

CIFAR100 = Path(os.environ.get("DATA") or SHARED / "data" / "cifar100")
WARM_UPS = WARM_UP_STEPS + 2 if ON_GPU else 1


def budget_of(suite, gpu_batch, cpu_batch):
    return load_suite(suite, settings=[f"batch_size={gpu_batch if ON_GPU else cpu_batch}"]).budget


def our_step(name, budget, classes, after_choosing=lambda model: None, precision=PRECISION, **arguments):
    """With the defaults of `dccbench run`."""
    model = create_model(name, img_size=budget.image_size, num_classes=classes, **arguments)
    chosen = choose(Options(device=DEVICE.type), budget, model, precision, Ranks(DEVICE))
    after_choosing(model)
    stepper = Stepper(
        model.to(DEVICE),
        budget,
        precision,
        Ranks(DEVICE),
        micro_batch=budget.batch_size,
        compiled=bool(chosen.compiled),
        cuda_graph=bool(chosen.cuda_graph),
    )
    return lambda inputs, targets: stepper(inputs, targets, 1e-4).loss


def our_steps(budget, classes):
    steps = {"dccbench": our_step("dccnet_ti", budget, classes)}
    if ON_GPU:
        steps["dccbench, Triton"] = our_step("dccnet_ti", budget, classes, backend="triton")
    return steps


def made_up_batch(budget, classes=1000):
    count, size = budget.batch_size, budget.image_size
    return torch.randn(count, 3, size, size, device=DEVICE), torch.eye(count, classes, device=DEVICE)


def test_a_step_at_224_px(benchmark):
    budget = budget_of("imagenet", 256, 16)
    steps = {
        "plain": plain_step(budget, 1000, PRECISION, DEVICE),
        **our_steps(budget, 1000),
        "dccbench, no mixer": our_step("nomixer_ti", budget, 1000),
    }
    batch = made_up_batch(budget)
    cases = {name: partial(step, *batch) for name, step in steps.items()}
    report(benchmark, f"dccnet_ti, a step of {budget.batch_size} at 224 px", cases, 9, WARM_UPS)
    assert all(case().isfinite() for case in cases.values())


def fuse_attention(model):
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = True


def test_a_nano_step(benchmark):
    budget = load_suite("ablation-nano").budget
    steps = {
        "deit_nano, fused attention": our_step("deit_nano", budget, 100, fuse_attention),
        "deit_nano, unfused attention": our_step("deit_nano", budget, 100, unfuse_attention),
        "dccnet_nano, on matmul": our_step("dccnet_nano", budget, 100, backend="matmul"),
        **{name: our_step(name, budget, 100) for name in ("deit_nano", "dccnet_nano", "nomixer_nano")},
    }
    batch = made_up_batch(budget, 100)
    cases = {name: partial(step, *batch) for name, step in steps.items()}
    report(benchmark, f"A step of {budget.batch_size} at 32 px", cases, 15, WARM_UPS)
    assert all(case().isfinite() for case in cases.values())


def use_mkl(model):
    for module in model.modules():
        if isinstance(module, OneDnnLinear):
            module.__class__ = torch.nn.Linear


@pytest.mark.skipif(ON_GPU, reason="compares two libraries for CPUs")
@pytest.mark.parametrize(("name", "images"), [("dccnet_ti", 16), ("deit_ti", 16), ("dccnet_nano", 128)])
def test_linear_layers_in_fp32(benchmark, name, images):
    budget = budget_of("ablation-nano", images, images)
    paths = {"MKL": use_mkl, "oneDNN": use_onednn, "the default": lambda model: None}
    batch = made_up_batch(budget, 100)
    cases = {key: partial(our_step(name, budget, 100, path, "fp32"), *batch) for key, path in paths.items()}
    report(benchmark, f"{name}, a step of {images} at 32 px", cases, 7, WARM_UPS, "fp32")
    assert all(case().isfinite() for case in cases.values())


@pytest.mark.parametrize(
    ("name", "suite", "batches"),
    [
        ("dccnet_ti", "imagenet", (256, 16)),
        ("dccnet_ti", "cifar100-short", (128, 128)),
        ("dccnet_nano", "ablation-nano", (128, 128)),
    ],
)
def test_profile_a_step(name, suite, batches):
    budget = budget_of(suite, *batches)
    step = partial(our_step(name, budget, 100), *made_up_batch(budget, 100))
    for _ in range(WARM_UPS):
        step()
    with torch.profiler.profile() as profile:
        assert step().isfinite()
    kind = torch.autograd.DeviceType.CUDA if ON_GPU else torch.autograd.DeviceType.CPU
    times = {
        event.key: event.self_device_time_total if ON_GPU else event.self_cpu_time_total
        for event in profile.key_averages()
        if event.device_type == kind
    }
    print(f"\n{name}, shares of a step at {budget.image_size} px")
    for key in sorted(times, key=times.get, reverse=True)[:12]:
        print(f"  {times[key] / sum(times.values()):6.1%}  {key[:90]}")


class Pictures(torch.utils.data.Dataset):
    """Decoded already and in memory, as torchvision holds CIFAR."""

    def __init__(self, split):
        self.split, self.transform = split, None

    def __len__(self):
        return len(self.split)

    def __getitem__(self, index):
        return self.transform(self.split.image(index)), int(self.split.labels[index])


def timms_epoch(split, budget, steps):
    from torchvision.transforms import RandomCrop

    mixup = timm.data.FastCollateMixup(budget.mixup, budget.cutmix, label_smoothing=0.1, num_classes=100)
    pictures, workers = Pictures(split), hardware.default_workers(DEVICE)
    loader = timm.data.create_loader(
        pictures,
        (3, 32, 32),
        budget.batch_size,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        color_jitter=None,
        collate_fn=mixup,
        num_workers=workers,
        persistent_workers=workers > 0,
        device=DEVICE,
    )
    # timm has no padded crop, so its resized one is swapped for the recipe's.
    pictures.transform.transforms[0] = RandomCrop(32, budget.crop_padding)
    step = plain_step(budget, 100, PRECISION, DEVICE)
    return lambda: [step(*batch) for batch in itertools.islice(loader, steps)]


def our_epoch(split, budget, steps, step):
    batches, positions = TrainingBatches(split, 100, budget, 0, DEVICE, 0), np.arange(budget.batch_size)
    fingerprint = BatchFingerprint("", positions, 32, Ranks(DEVICE))

    def train(batch):
        fingerprint.add_draws(batch.draws)
        fingerprint.add_pixels(batch.inputs, batch.targets)
        return step(batch.inputs, batch.targets)

    return lambda: [train(batch) for batch in batches.at_steps(range(steps), positions)]


@pytest.mark.skipif(not CIFAR100.exists(), reason="set DATA to CIFAR-100's folder")
def test_a_cifar100_epoch(benchmark):
    split, budget = open_dataset(str(CIFAR100)).train, budget_of("cifar100", 512, 32)
    steps = len(split) // budget.batch_size if ON_GPU else 3
    cases = {"timm's loader, plain step": timms_epoch(split, budget, steps)}
    cases |= {name: our_epoch(split, budget, steps, step) for name, step in our_steps(budget, 100).items()}
    report(benchmark, f"dccnet_ti, {steps} CIFAR-100 steps of {budget.batch_size}", cases, 5, warm_ups=1)
    assert all(len(case()) == steps for case in cases.values())
