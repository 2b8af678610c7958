"""What one point of the sweep runs: a mixer or a whole model, and its input."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dccbench.cost.count import add_up, count_on
from dccbench.kernels.constant import Constant
from dccbench.kernels.linear import use_onednn
from dccbench.models.backbone import MixerNet
from dccbench.models.custom.mixer import check_shape
from dccbench.models.mixers.field import Attention
from dccbench.models.mixers.fourier import FourierMixer
from dccbench.models.mixers.registry import build_mixer
from dccbench.records.formats import Cost
from dccbench.records.scaling import NAIVE, RIVAL, Mode, Network, Scope, Settings
from dccbench.runtime.hardware import autocast, uses_onednn_linear
from dccbench.spec.budget import Precision
from dccbench.spec.model import ModelSpec

# Left to itself, PyTorch falls back to the N×N matrix without a word. With this list it raises.
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def build_module(model: ModelSpec, scope: Scope, side: int, network: Network) -> nn.Module:
    def make_mixer(dim: int, grid: tuple[int, int], layer_index: int = 0) -> nn.Module:
        mixer = build_mixer(model, dim, grid, layer_index)
        assert mixer is not None, "the request refuses a model with none"
        if model.name == NAIVE and isinstance(mixer, Attention):
            mixer.fused_attn = False
        return mixer

    if scope == "mixer":
        return make_mixer(network.width, (side, side))
    return MixerNet(
        [make_mixer],
        img_size=side * network.patch_size,
        patch_size=network.patch_size,
        num_classes=network.classes,
        embed_dim=network.width,
        depth=network.depth,
        mlp_ratio=network.mlp_ratio,
    )


def count_unrun(model: ModelSpec, scope: Scope, side: int, network: Network) -> Cost | None:
    """Count one image on the meta device, whose tensors have shapes and no values, so any size fits.

    Not so a user's mixer, which may need values, or may cache a table that a real pass would then be given.
    """
    if model.user_code:
        return None
    with torch.device("meta"):
        module = build_module(model, scope, side, network)
        one_image = torch.empty(1, *_input_shape(scope, side, network))
    return add_up(count_on(module, one_image, is_mixer=scope == "mixer"))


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
    scope: Scope
    fused_only: bool

    @classmethod
    def build(
        cls, model: ModelSpec, scope: Scope, mode: Mode, side: int, settings: Settings, device: torch.device
    ) -> "Workload":
        network, backward = settings.network, mode == "forward_backward"
        shape = _input_shape(scope, side, network)
        batch = torch.randn(settings.batch, *shape, device=device)
        # A mixer hands a gradient to the layer below it. Images need none.
        batch.requires_grad_(backward and scope == "mixer")
        # Weights too large for a GPU must fail there, and not first fill the host's memory, which has no cap.
        with device:
            module = build_module(model, scope, side, network)
        module.to(device).train(backward)
        if uses_onednn_linear(settings.precision, device):
            use_onednn(module)
        return cls(module, batch, backward, settings.precision, scope, model.name == RIVAL)

    @property
    def device(self) -> torch.device:
        return self.batch.device

    @property
    def backend(self) -> str:
        """Name the Fourier mixers' back end. Other mixers have none."""
        for module in self.module.modules():
            if isinstance(module, FourierMixer):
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
        # A plain attribute holds memory as a buffer does.
        tables += [
            value
            for module in self.module.modules()
            if not isinstance(module, Constant)
            for value in vars(module).values()
            if isinstance(value, Tensor)
        ]
        held = {self.batch, *self.module.parameters(), *self.module.buffers(), *tables}
        return sum(tensor.numel() * tensor.element_size() for tensor in held)

    def count(self) -> Cost:
        with autocast(self.precision, self.device):
            return add_up(count_on(self.module, self.batch[:1], is_mixer=self.scope == "mixer"))

    def run(self) -> None:
        """One pass. It leaves nothing allocated, so that each pass starts alike."""
        kernels = sdpa_kernel(_FUSED) if self.fused_only else nullcontext()
        with torch.set_grad_enabled(self.backward), autocast(self.precision, self.device), kernels:
            output = self.module(self.batch)
        if self.scope == "mixer":
            check_shape(self.module, self.batch, output)
        if self.backward:
            leaves = [tensor for tensor in (self.batch, *self.module.parameters()) if tensor.requires_grad]
            # The output serves as its own gradient: dense, as a real one is, and at no cost.
            torch.autograd.grad(output, leaves, output.detach(), allow_unused=True)
