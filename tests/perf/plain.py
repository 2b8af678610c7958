"""The baselines: the layers and the training step as one would first write them."""

import torch
from torch import nn

from dccbench.models.backbone import MixerNet
from dccbench.runtime.hardware import autocast


class PlainFilter(nn.Module):
    """Eager `torch.fft` in fp32. With `reduction`, it has DCCNet's gate."""

    def __init__(self, dim, grid, reduction=None):
        super().__init__()
        self.complex_weight = nn.Parameter(0.02 * torch.randn(grid[0], grid[1] // 2 + 1, dim, 2))
        self.gated = reduction is not None
        if self.gated:
            self.w1 = nn.Parameter(0.02 * torch.randn(dim, dim // reduction, 2))
            self.w2 = nn.Parameter(0.02 * torch.randn(dim // reduction, dim, 2))

    def forward(self, x):
        spectrum = torch.fft.rfft2(x.float(), dim=(1, 2), norm="ortho")
        filtered = spectrum * torch.view_as_complex(self.complex_weight)
        if self.gated:
            gate = spectrum.mean((1, 2)) @ torch.view_as_complex(self.w1) @ torch.view_as_complex(self.w2)
            filtered = filtered * gate[:, None, None]
        return torch.fft.irfft2(filtered, s=x.shape[1:3], dim=(1, 2), norm="ortho")


def plain_step(budget, classes, precision, device):
    """Return a function that trains DCCNet-Ti on one batch: eager, under autocast, with default AdamW."""
    model = MixerNet(
        [lambda dim, grid, _: PlainFilter(dim, grid, 16)],
        img_size=budget.image_size,
        patch_size=4 if budget.image_size <= 32 else 16,
        num_classes=classes,
    ).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def step(inputs, targets):
        optimiser.zero_grad()
        with autocast(precision, device):
            loss = nn.functional.cross_entropy(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), budget.clip_norm)
        scaler.step(optimiser)
        scaler.update()
        return loss.detach()

    return step
