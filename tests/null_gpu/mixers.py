"""Users' mixers that behave otherwise on a GPU."""

import ctypes
import os
import signal
from pathlib import Path

import torch
from torch import nn


class Convolving(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.mix = nn.Conv2d(dim, dim, 3, padding=1)

    def forward(self, x):
        return self.mix(x.movedim(-1, 1)).movedim(1, -1)


class Crashing(Convolving):
    def forward(self, x):
        return ctypes.string_at(0) if x.is_cuda else super().forward(x)


class Synchronising(Convolving):
    """Sync debug mode does not see this wait, so it spoils the capture."""

    def forward(self, x):
        if x.is_cuda:
            torch.cuda.synchronize()
        return super().forward(x)


class Interrupted(Convolving):
    """Asks its run to stop while it is being captured, once."""

    def forward(self, x):
        if x.is_cuda and torch.cuda.is_current_stream_capturing() and not Path("stopped").exists():
            Path("stopped").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return super().forward(x)
