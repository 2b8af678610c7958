"""Each fast path against its plain twin: in values, in the weights' change, and in time."""

import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dccbench.data.batches import Batch, TrainingBatches
from dccbench.data.splits import DecodedSplit
from dccbench.errors import DisagreementError
from dccbench.kernels.choice import Backend, FourierFilter
from dccbench.models.mixers.fourier import DynamicCircularConv, GlobalFilter
from dccbench.models.registry import build_model, resolve_model
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.runtime.state import seed_everything
from dccbench.spec.budget import Budget, Precision
from dccbench.spec.suite import load_suite
from dccbench.training.graph import WARM_UP_STEPS, CaptureError
from dccbench.training.step import Stepper

CLASSES = 10
PATCH = 4
# At a learning rate of 0, so that the twins still have the same weights once a graph is being replayed,
# and once fp16's scaler has found its scale.
STILL_STEPS = WARM_UP_STEPS + 3
STEPS = STILL_STEPS + 8
# As shares of the twin's. A layer's is of the largest element, and the others are of the norm.
LAYER_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 2e-2}
GRADIENT_TOLERANCE = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}
CHANGE_TOLERANCE = 0.1
PIXEL_TOLERANCE = 0.05


class Compared(NamedTuple):
    detail: str
    speedup: float | None = None

    def __str__(self) -> str:
        return self.detail


@dataclass(frozen=True)
class StepConfig:
    """One way to take a training step. The defaults are the plainest."""

    backend: Backend = "fft"
    precision: Precision = "fp32"
    compiled: bool = False
    cuda_graph: bool = False


class _PlainFilter(nn.Module):
    """Shares no code with a back end, so that a fault shows which one is wrong."""

    def forward(self, x: Tensor, weight: Tensor, gain: Tensor | None) -> Tensor:
        spectrum = torch.fft.rfft2(x, dim=(1, 2)) * torch.view_as_complex(weight)
        if gain is not None:
            spectrum = spectrum * torch.view_as_complex(gain)[:, None, None]
        y: Tensor = torch.fft.irfft(torch.fft.ifft(spectrum, dim=1), x.shape[2], dim=2)
        return y


@dataclass(frozen=True)
class TwinBench:
    """A shallow DCCNet, on made-up images. On a GPU it has DCCNet-Ti's width, and a real batch."""

    device: torch.device
    grid: tuple[int, int] = (8, 8)
    depth: int = 2

    @property
    def width(self) -> int:
        return 256 if self.device.type == "cuda" else 32

    @property
    def budget(self) -> Budget:
        images = 256 if self.device.type == "cuda" else 16
        settings = [f"image_size={PATCH * max(self.grid)}", f"batch_size={images}", "clip_norm=0"]
        return load_suite("cifar100", settings=settings).budget

    def compare(self, fast: StepConfig, plain: StepConfig) -> Compared:
        batches = list(self._batches(self.device, [range(STEPS)]))
        ours, twin = _Trainee(self, fast), _Trainee(self, plain)
        gaps = map(_gap, *(each.gradients_after(batches[:STILL_STEPS]) for each in (ours, twin)))
        values = _within("gradients", torch.stack(list(gaps)).max(), GRADIENT_TOLERANCE[fast.precision])
        change, speedup = self._race(ours, batches[STILL_STEPS:], twin, batches[STILL_STEPS:])
        return Compared(f"{values}, {change}", speedup)

    def compare_backend(self, fast: StepConfig, plain: StepConfig) -> Compared:
        """The layers alone come first, since the rest of a network would hide a small fault."""
        precisions: list[Precision] = ["fp32", fast.precision]
        *_, values = (self._compare_layers(fast.backend, each) for each in dict.fromkeys(precisions))
        if fast == plain:
            return Compared(values)
        detail, speedup = self.compare(fast, plain)
        return Compared(f"{values}, {detail}", speedup)

    def compare_augmentation(self) -> Compared:
        """The twin augments on the host, one step at a time."""
        host, one_by_one = torch.device("cpu"), [range(step, step + 1) for step in range(STEPS)]
        seconds, batches = [], []
        for device, stretches in ((self.device, [range(STEPS)]), (host, one_by_one)):
            list(self._batches(device, stretches))
            served, started = self._batches(device, stretches), clock(device)
            batches.append(list(served))
            seconds.append(clock(device) - started)
        gaps = [
            _gap(*pair)
            for ours, twin in zip(*batches, strict=True)
            for pair in ((ours.inputs, twin.inputs), (ours.targets, twin.targets))
        ]
        values = _within("batches", torch.stack(gaps).max(), PIXEL_TOLERANCE)
        change, _ = self._race(
            _Trainee(self, StepConfig()), batches[0], _Trainee(self, StepConfig()), batches[1]
        )
        return Compared(f"{values}, {change}", seconds[1] / seconds[0])

    def _race(
        self, ours: "_Trainee", our_batches: list[Batch], twin: "_Trainee", twins_batches: list[Batch]
    ) -> tuple[str, float]:
        """They take turns, so that other work on the machine slows both."""
        lr, speedups = self.budget.lr, []
        for own, other in zip(our_batches, twins_batches, strict=True):
            seconds = ours.seconds_to_step(own, lr)
            speedups.append(twin.seconds_to_step(other, lr) / seconds)
        gap = _gap(ours.change(), twin.change())
        return _within("weights' change", gap, CHANGE_TOLERANCE), statistics.median(speedups)

    def _compare_layers(self, backend: Backend, precision: Precision) -> str:
        grid, gaps = self.grid, []
        for mixer in (DynamicCircularConv, GlobalFilter):
            seed_everything(0, 0, 0)
            ours = mixer(self.width, grid, backend=backend)
            twin = mixer(self.width, grid, backend="fft").double()
            layer = next(each for each in twin.modules() if isinstance(each, FourierFilter))
            layer.backends["fft"] = _PlainFilter()
            twin.load_state_dict(ours.state_dict())
            # One image more than a program of the gradient kernel adds up.
            x, dy = torch.randn(2, 17, *grid, self.width)
            with hardware.gpu_arithmetic(precision, self.device):
                found = _passes(ours.to(self.device), x.to(self.device), dy.to(self.device), precision)
            for one, other in zip(found, _passes(twin, x.double(), dy.double(), "fp32"), strict=True):
                gaps.append((one.cpu() - other).abs().max() / other.abs().max())
        return _within(f"{precision} layers", torch.stack(gaps).max(), LAYER_TOLERANCE[precision])

    def _batches(self, device: torch.device, stretches: Sequence[range]) -> Iterable[Batch]:
        """Each class is a coarse pattern under noise, so that there is something to learn."""
        budget, random = self.budget, np.random.default_rng(0)
        labels = np.arange(4 * budget.batch_size) % CLASSES
        patterns = random.integers(0, 192, (CLASSES, 2, 2, 3), dtype=np.uint8)
        pixels = patterns.repeat(budget.image_size // 2, 1).repeat(budget.image_size // 2, 2)[labels]
        pixels += random.integers(0, 64, pixels.shape, dtype=np.uint8)
        batches = TrainingBatches(DecodedSplit(pixels, labels), CLASSES, budget, 0, device, 0)
        return (each for steps in stretches for each in batches.at_steps(steps, np.arange(budget.batch_size)))


class _Trainee:
    def __init__(self, bench: TwinBench, config: StepConfig) -> None:
        self._config, self._device, budget = config, bench.device, bench.budget
        seed_everything(0, 0, 0)
        # With the paper's gate, which starts near 0, the filter would hardly reach the loss.
        model = build_model(
            resolve_model("dccnet_nano", budget.image_size),
            num_classes=CLASSES,
            img_size=budget.image_size,
            patch_size=PATCH,
            embed_dim=bench.width,
            depth=bench.depth,
            gate="one_plus_alpha",
            backend="fft",
        )
        for layer in model.modules():
            if isinstance(layer, FourierFilter):
                layer.use(config.backend)  # whatever the environment asks for
        model.to(bench.device)
        # Adam scales up the rounding noise in a gradient that is zero in theory, as a bias's can be.
        self._weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        self._start = nn.utils.parameters_to_vector(self._weights).detach()
        self._stepper = Stepper(
            model,
            budget,
            config.precision,
            Ranks(bench.device),
            micro_batch=budget.batch_size,
            compiled=config.compiled,
            cuda_graph=config.cuda_graph,
        )

    def gradients_after(self, batches: Sequence[Batch]) -> list[Tensor]:
        for batch in batches:
            self.seconds_to_step(batch, 0.0)
        if self._config.cuda_graph and not self._stepper.replays_graph:
            raise CaptureError("the step was not captured as a graph")
        # Steps that fp16's scaler skipped would leave the twins with different moments.
        # They are zeroed in place, since a graph holds their addresses.
        for moments in self._stepper.optimiser.inner.state.values():
            torch._foreach_zero_(list(moments.values()))
        return [each.grad.clone() for each in self._weights if each.grad is not None]

    def seconds_to_step(self, batch: Batch, lr: float) -> float:
        inputs, targets = batch.inputs.to(self._device), batch.targets.to(self._device)
        with hardware.gpu_arithmetic(self._config.precision, self._device):
            started = clock(self._device)
            self._stepper(inputs, targets, lr)
            return clock(self._device) - started

    def change(self) -> Tensor:
        return nn.utils.parameters_to_vector(self._weights).detach() - self._start


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _passes(mixer: nn.Module, x: Tensor, dy: Tensor, precision: Precision) -> list[Tensor]:
    x = x.detach().requires_grad_()
    with hardware.autocast(precision, x.device):
        y = mixer(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *mixer.parameters()], dy.to(y.dtype))]


def _gap(ours: Tensor, twin: Tensor) -> Tensor:
    gap: Tensor = (ours.cpu() - twin.cpu()).norm() / twin.cpu().norm()
    return gap


def _within(what: str, gap: Tensor, tolerance: float) -> str:
    if not gap <= tolerance:  # which also catches NaN
        raise DisagreementError(
            f"{what} off by {gap:.1e} of the plain twin's, where {tolerance:g} is allowed"
        )
    return f"{what} {gap:.0e}"
