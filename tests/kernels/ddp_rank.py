"""One rank of two. Saves DDP's gradients on Triton, and those of the whole batch on the FFT."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from dccbench.models import DynamicCircularConv

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
ours, plain = (DynamicCircularConv(8, (4, 5), 2, backend=backend) for backend in ("triton", "fft"))
plain.load_state_dict(ours.state_dict())
x = torch.randn(4, 4, 5, 8, requires_grad=True)
assert ours.backend_for(x) == "triton"

wrapped = torch.nn.parallel.DistributedDataParallel(ours)
# DDP notices a parameter that had no gradient only at the second step.
for _ in range(2):
    wrapped.zero_grad()
    wrapped(x.chunk(2)[rank]).square().mean().backward()
plain(x).square().mean().backward()
gradients = [[parameter.grad for parameter in mixer.parameters()] for mixer in (ours, plain)]
torch.save(gradients, Path(sys.argv[1]) / f"{rank}.pt")
dist.destroy_process_group()
