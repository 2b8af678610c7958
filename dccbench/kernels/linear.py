"""Linear layers as 1×1 convolutions, which PyTorch gives to oneDNN and not to its matrix library, MKL."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# On one thread, PyTorch hands a 1×1 convolution of fewer images back to MKL.
ONEDNN_MIN_IMAGES = 16
# Below this, as in a classifier's head, reordering the weights costs more than the product gains.
MIN_ROWS = 160


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        rows = x.shape[:-1].numel()
        if rows < MIN_ROWS or not (x.is_cpu and x.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        flat = x.reshape(rows, self.in_features)
        if spare := -rows % ONEDNN_MIN_IMAGES:
            flat = F.pad(flat, (0, 0, 0, spare))
        # Rows of features are images in channels-last order already, so nothing is copied.
        images = flat.view(ONEDNN_MIN_IMAGES, -1, 1, self.in_features).permute(0, 3, 1, 2)
        y = F.conv2d(images, self.weight[:, :, None, None], self.bias).permute(0, 2, 3, 1).flatten(0, 2)
        return (y[:rows] if spare else y).reshape(*x.shape[:-1], self.out_features)


def use_onednn(model: nn.Module) -> None:
    """Change the class and not the layer, which keeps its parameters, hooks and ties. Subclasses stay."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
