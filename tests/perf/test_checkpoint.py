"""What saving a checkpoint costs, beside the training that it interrupts."""

import itertools
import time

import torch

from dccbench.models import create_model
from dccbench.runtime.hardware import choose_device, choose_precision
from dccbench.runtime.ranks import Ranks
from dccbench.spec.options import DEFAULT_CHECKPOINT_MINUTES
from dccbench.spec.suite import load_suite
from dccbench.training.checkpoints import newest_whole_checkpoint, save_checkpoint
from dccbench.training.step import Stepper

BATCH = 64
TRAINING_S = 20


def test_saving_beside_training(benchmark, tmp_path):
    device = torch.device(choose_device(None))
    budget = load_suite("cifar100", settings=[f"batch_size={BATCH}"]).budget
    precision = choose_precision("auto", device)
    model = create_model("dccnet_ti", img_size=32, num_classes=100).to(device)
    stepper = Stepper(model, budget, precision, Ranks(device), micro_batch=BATCH, compiled=False)
    inputs, targets = torch.randn(BATCH, 3, 32, 32, device=device), torch.eye(BATCH, 100, device=device)
    steps, training_s = itertools.count(1), []

    def train():
        started = time.perf_counter()
        while time.perf_counter() - started < TRAINING_S:
            stepper(inputs, targets, 1e-4).loss.item()
        training_s.append(time.perf_counter() - started)

    def save():
        states = {"model": model.state_dict(), "optimiser": stepper.optimiser.state_dict()}
        assert save_checkpoint(tmp_path, next(steps), precision, states)

    benchmark.pedantic(save, setup=train, rounds=3)

    saving_s, size = benchmark.stats["mean"], newest_whole_checkpoint(tmp_path).path.stat().st_size
    between_s = sum(training_s) / len(training_s)
    print(
        f"\n{size / 2**20:.0f} MiB saved in {saving_s:.2f} s: "
        f"{saving_s / (saving_s + between_s):.2%} of this run, "
        f"which saved every {between_s:.0f} s, "
        f"or {saving_s / (60 * DEFAULT_CHECKPOINT_MINUTES):.3%} at the default interval"
    )
