"""Take steps on the stand-in, and print what it counted as JSON. The first argument names the job."""

import ctypes
import gc
import json
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import dccbench
from dccbench.data.fingerprint import BatchFingerprint
from dccbench.models import DynamicCircularConv, create_model
from dccbench.models.registry import resolve_model
from dccbench.runtime.memory import MIB
from dccbench.runtime.ranks import Ranks
from dccbench.spec.presets import bundled
from dccbench.spec.suite import load_suite
from dccbench.training.graph import WARM_UP_STEPS, GraphedPasses
from dccbench.training.step import Stepper
from tests.support import TINY

GPU = torch.device("cuda", 0)


def count(work):
    """Return the launches and the waits for the GPU that `work` costs."""
    counters = [
        ctypes.c_long.in_dll(ctypes.CDLL(None), f"null_gpu_{name}") for name in ("launches", "host_waits")
    ]
    before = [counter.value for counter in counters]
    work()
    return [counter.value - start for counter, start in zip(counters, before, strict=True)]


def warm_step(name, size, images, graph="whole", precision="bf16", **arguments):
    budget = load_suite(
        "cifar100", settings=[f"image_size={size}", f"batch_size={images}", "ema_decay=0.9"]
    ).budget
    model = create_model(name, img_size=size, num_classes=10, **arguments).to(GPU)
    fingerprint = BatchFingerprint("", np.arange(images), size, Ranks(GPU))
    stepper = Stepper(
        model,
        budget,
        precision,
        Ranks(GPU),
        micro_batch=images,
        compiled=False,
        cuda_graph=bool(graph),
        on_step=fingerprint.add_pixels,
    )
    if graph == "passes":
        stepper._graph = GraphedPasses(stepper._accumulate)
    batch = torch.zeros(images, 3, size, size, device=GPU), torch.zeros(images, 10, device=GPU)
    for _ in range(WARM_UP_STEPS + 1):
        stepper(*batch, 1e-3)
    return lambda: stepper(*batch, 1e-3)


def every_architecture():
    """One model of each kind, the smallest that is bundled."""
    found = {}
    for name in sorted(bundled("model"), key=lambda name: "nano" not in name):
        spec = resolve_model(name, 32)
        kind = spec.architecture, *(str(spec.arguments.get(key)) for key in ("squeeze", "excitation", "stem"))
        if kind not in found:
            found[kind] = name, count(warm_step(name, 32 if "nano" in name else 224, 2))
    return dict(found.values())


def mixer_launches():
    """Of both passes on DCCNet-Ti's tokens, by back end. "triton, plain gate" leaves the gate to PyTorch."""

    def both_passes():
        with torch.autocast("cuda", torch.bfloat16):
            y = mixer(x)
        torch.autograd.grad(y, [x, *mixer.parameters()], y.detach())

    found, x = {}, torch.zeros(8, 14, 14, 256, device=GPU, requires_grad=True)
    for name in sys.argv[2:]:
        mixer = DynamicCircularConv(256, (14, 14), backend=name.partition(",")[0]).to(GPU)
        with (
            mock.patch("dccbench.models.mixers.fourier.FusedFilter", type(None))
            if "," in name
            else nullcontext()
        ):
            both_passes()
            found[name] = count(both_passes)
    return found


def step_costs():
    """Launches, waits and peak MiB of DCCNet-Ti's step at 224 px, by how much of it a graph holds."""
    found = {}
    for graph in ("", "passes", "whole"):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        counted = count(warm_step("dccnet_ti", 224, 256, graph, backend="triton"))
        found[graph or "none"] = [*counted, torch.cuda.max_memory_reserved() // MIB]
    return found


def under_memory_caps():
    """Train and evaluate within each cap, from too small for a batch to large enough for a graph."""
    found, total = {}, torch.cuda.mem_get_info()[1]
    budget = {"steps": 5, "image_size": 32, "batch_size": 360, "randaugment_ops": 0}
    for cap_mib in map(int, sys.argv[2:]):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(cap_mib * MIB / total)
        with tempfile.TemporaryDirectory() as out:
            folder = dccbench.run(
                TINY, models="deit_nano", budget=budget, out=out, jobs=0, compile=False
            ).runs.folder.iloc[0]
            (launch,) = json.loads(Path(folder, "result.json").read_text())["launches"]
        found[cap_mib] = launch["micro_batch"], launch["cuda_graph"]
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
