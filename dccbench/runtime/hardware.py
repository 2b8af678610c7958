"""What the machine offers: its device, its fastest precision, and its cores."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from dccbench.errors import InputError
from dccbench.records.formats import Hardware
from dccbench.runtime.ranks import Ranks
from dccbench.spec.budget import Precision
from dccbench.spec.options import DeviceType

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_DEFAULT_WORKERS = 16
_FIRST_BF16_GPU = (8, 0)
# The rest is for each process's CUDA context, which PyTorch's cap does not count.
_SHARED_GPU_MEMORY = 0.8
_OVERLAPPED_BYTES = 2**17


def choose_device(requested: DeviceType | None) -> DeviceType:
    # The count comes from the driver's management library, which works where CUDA itself is too new for it.
    if requested != "cpu" and not torch.cuda.is_available() and torch.cuda.device_count():
        raise InputError(
            f"torch {torch.__version__} cannot use this machine's GPU, whose driver is likely too old for "
            f"CUDA {torch.version.cuda}. Install torch's build for CUDA 12.6, or use --device cpu."
        )
    if requested == "cuda" and not torch.cuda.is_available():
        if not torch.backends.cuda.is_built():
            raise InputError(
                f"torch {torch.__version__} is built without CUDA. Install a CUDA build, or use --device cpu."
            )
        raise InputError(
            "--device cuda: PyTorch sees no GPU here. Use --device cpu, or submit to a GPU node."
        )
    device_type = requested or ("cuda" if torch.cuda.is_available() else "cpu")
    if device_type == "cuda":
        _check_gpu_is_supported()
    return device_type


def _check_gpu_is_supported() -> None:
    """PyTorch's CUDA 13 builds have no kernels for the paper's V100, and would fail at the first one."""
    major, minor = torch.cuda.get_device_capability()
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if built_for and 10 * major + minor < min(built_for):
        raise InputError(
            f"torch {torch.__version__} was not built for this GPU (compute capability {major}.{minor}). "
            "Install a build that was, such as one for CUDA 12.6."
        )


def choose_precision(requested: Precision | str, device: torch.device) -> Precision:
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device) >= _FIRST_BF16_GPU
        if requested == "bf16" and not has_bf16:
            raise InputError("precision is bf16, which this GPU lacks. Use a newer GPU, or precision fp16.")
        fastest: Precision = "bf16" if has_bf16 else "fp16"
    else:
        fastest = "bf16" if {"avx512_bf16", "amx_bf16"} & set(_cpu_fact("flags").split()) else "fp32"
    return next((name for name in DTYPES if name == requested), fastest)


def uses_cpu_bf16_units(precision: Precision, device: torch.device) -> bool:
    """There, with or without AMX, fused attention's backward pass is slower than plain products."""
    return device.type == "cpu" and precision == choose_precision("auto", device) == "bf16"


def uses_onednn_linear(precision: Precision, device: torch.device) -> bool:
    """MKL leaves AVX-512 unused on AMD's CPUs. On any other it is the faster, and most of all backward.

    This is a rule and not a timing, so that every run on a machine adds up in the same order.
    """
    return (
        (device.type, precision) == ("cpu", "fp32")
        and _cpu_fact("vendor_id") == "AuthenticAMD"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


@contextmanager
def gpu_arithmetic(precision: Precision, device: torch.device) -> Iterator[None]:
    """Let cuDNN look for its fastest kernels. fp32 means fp32, where convolutions would default to TF32."""
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = True
        if device.type == "cuda" and precision == "fp32":
            # Only the new names can always be read, and only the old ones keep both kinds in step when set.
            for part in (matmul, cudnn.conv, cudnn.rnn):
                undo.callback(setattr, part, "fp32_precision", part.fp32_precision)
            for owner, part in ((matmul, matmul), (cudnn, cudnn.conv)):
                undo.callback(setattr, owner, "allow_tf32", part.fp32_precision == "tf32")
                owner.allow_tf32 = False
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


def own_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
    # torchrun's ranks share one task's cores. Those that srun starts each have their own.
    sharing = 1 if "SUBMITIT_EXECUTOR" in os.environ else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, cores // sharing)


def default_workers(device: torch.device, runs_at_once: int = 1) -> int:
    """On a CPU the cores are better spent on the model."""
    cores = max(1, own_cores() // runs_at_once)
    return min(cores - 1, MAX_DEFAULT_WORKERS) if device.type == "cuda" else 0


def take_a_gpu(place: int, runs_at_once: int) -> torch.device:
    """Runs that share a GPU get equal parts of its memory, or one's micro-batch would depend on the rest."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", place % gpus)
    torch.cuda.set_device(device)
    # Inductor would start a worker for every core, in each run.
    if runs_at_once > 1 and "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        from torch._inductor import config

        config.compile_threads = max(1, min(own_cores() // runs_at_once, config.compile_threads or 1))
    if (sharing := len(range(device.index, runs_at_once, gpus))) > 1:
        torch.cuda.set_per_process_memory_fraction(_SHARED_GPU_MEMORY / sharing, device)
    return device


def gpu_libraries(device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {}
    versions = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    with suppress(metadata.PackageNotFoundError):
        versions["triton"] = metadata.version("triton")
    return versions


def describe_hardware(ranks: Ranks) -> Hardware:
    on_gpu = ranks.device.type == "cuda"
    return Hardware(
        device=ranks.device.type,
        name=torch.cuda.get_device_name(ranks.device)
        if on_gpu
        else _cpu_fact("model name") or platform.machine(),
        ranks=ranks.count,
        threads=torch.get_num_threads(),
        platform=f"{platform.system()} {platform.machine()}",
        instructions=None if on_gpu else torch.backends.cpu.get_cpu_capability(),
        onednn_linear=uses_onednn_linear("fp32", ranks.device),
    )


def _cpu_fact(key: str) -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(rf"^{key}\s*:(.*)", listing.read_text(), re.MULTILINE) if listing.exists() else None
    return found[1].strip() if found else ""


def upload(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of a GPU, so images on a stream of their own arrive during the step before."""
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor.to(device)
    # A copy from pageable memory may wait for the kernels that are already queued.
    if tensor.nbytes < _OVERLAPPED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    # Otherwise its memory could be given to the next copy while a kernel still reads it.
    copy.record_stream(computing)
    return copy


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
