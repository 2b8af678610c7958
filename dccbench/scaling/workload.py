"""What one point of the sweep runs: a mixer or a whole model, and its input."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from dccbench.cost.count import cost_of
from dccbench.cost.watch import work_by_module
from dccbench.kernels.constant import Constant
from dccbench.models import DynamicCircularConv, GlobalFilter
from dccbench.models.backbone import MixerNet
from dccbench.records.scaling import Mixer, Mode, Network, Scope, Settings
from dccbench.runtime.hardware import autocast
from dccbench.scaling.attention import Attention
from dccbench.spec.budget import Precision

# Each pair is one architecture. The meta device has no fused attention, and the FFT needs no tables built.
_COUNTED_AS: dict[Mixer, Mixer] = {"attention": "attention_naive", "dcc": "dcc_fft"}


def build_module(mixer: Mixer, scope: Scope, side: int, network: Network) -> nn.Module:
    def make_mixer(dim: int, grid: tuple[int, int]) -> nn.Module:
        if mixer == "dcc":
            return DynamicCircularConv(dim, grid, network.reduction)
        if mixer == "dcc_fft":
            return DynamicCircularConv(dim, grid, network.reduction, backend="fft")
        if mixer == "global_filter":
            return GlobalFilter(dim, grid)
        return Attention(dim, network.heads, fused=mixer == "attention")

    if scope == "mixer":
        return make_mixer(network.width, (side, side))
    return MixerNet(
        make_mixer,
        img_size=side * network.patch_size,
        patch_size=network.patch_size,
        num_classes=network.classes,
        embed_dim=network.width,
        depth=network.depth,
        mlp_ratio=network.mlp_ratio,
    )


def count_macs(mixer: Mixer, scope: Scope, side: int, network: Network) -> int:
    """For a forward pass of one image of side × side tokens."""
    return _count_on_meta(_COUNTED_AS.get(mixer, mixer), scope, side, network)


@cache
def _count_on_meta(mixer: Mixer, scope: Scope, side: int, network: Network) -> int:
    """Meta tensors have shapes and no values, so the largest size costs no more than the smallest."""
    with torch.device("meta"):
        module = build_module(mixer, scope, side, network).eval()
        one_image = torch.empty(1, *_input_shape(scope, side, network))
    return cost_of(work_by_module(module, one_image).values()).macs


def _input_shape(scope: Scope, side: int, network: Network) -> tuple[int, int, int]:
    pixels = side * network.patch_size
    return (side, side, network.width) if scope == "mixer" else (3, pixels, pixels)


@dataclass(frozen=True)
class Workload:
    """As in training, the weights and the input are fp32, and a lower precision comes from autocast."""

    module: nn.Module
    batch: Tensor
    backward: bool
    precision: Precision

    @classmethod
    def build(
        cls, mixer: Mixer, scope: Scope, mode: Mode, side: int, settings: Settings, device: torch.device
    ) -> "Workload":
        network, backward = settings.network, mode == "forward_backward"
        shape = _input_shape(scope, side, network)
        batch = torch.randn(settings.batch, *shape, device=device)
        # A mixer hands a gradient to the layer below it. Images need none.
        batch.requires_grad_(backward and scope == "mixer")
        module = build_module(mixer, scope, side, network).to(device).train(backward)
        return cls(module, batch, backward, settings.precision)

    @property
    def device(self) -> torch.device:
        return self.batch.device

    @property
    def backend(self) -> str:
        """Name the Fourier mixers' back end. Attention has none."""
        for module in self.module.modules():
            if isinstance(module, DynamicCircularConv | GlobalFilter):
                with autocast(self.precision, self.device):
                    return module.backend_for(self.batch.new_empty(0, *module.grid, module.dim))
        return ""

    @property
    def resident_bytes(self) -> int:
        """The input, the weights and the tables of the back end in use, which all outlast a pass."""
        used = f".backends.{self.backend}."
        tables = [
            module.values
            for name, module in self.module.named_modules()
            if isinstance(module, Constant) and (".backends." not in name or used in name)
        ]
        return sum(tensor.nbytes for tensor in (self.batch, *self.module.parameters(), *tables))

    def run(self) -> None:
        """One pass. It leaves nothing allocated, so that each pass starts alike."""
        with torch.set_grad_enabled(self.backward), autocast(self.precision, self.device):
            output = self.module(self.batch)
        if self.backward:
            leaves = [tensor for tensor in (self.batch, *self.module.parameters()) if tensor.requires_grad]
            # The output serves as its own gradient: dense, as a real one is, and at no cost.
            torch.autograd.grad(output, leaves, output.detach())
