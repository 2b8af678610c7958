"""Compile the stand-in for CUDA, and give the environment in which a process runs on it."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import torch

from tests.support import ROOT

HERE = Path(__file__).parent
DEVICE_NAME = "Null GPU"
# PyTorch looks these up by name, so no symbol table lists them.
NVML = """
    nvmlInit nvmlInit_v2 nvmlSystemGetCudaDriverVersion_v2 nvmlDeviceGetHandleByPciBusId_v2
    nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2
    nvmlDeviceGetComputeRunningProcesses nvmlDeviceGetGpuFabricInfoV
"""
PRODUCTS = re.compile(r"cublas\w*[Gg]em[mv]\w*|cublasLtMatmul|cufftXtExec")


def header_folder():
    return Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"


def obstacle():
    if not (torch.version.cuda or "").startswith("13.") or not find_spec("triton"):
        return "needs a CUDA 13 build of torch, with Triton"
    if not re.search(r"#define CUDART_VERSION\s+13", (header_folder() / "cuda_runtime_api.h").read_text()):
        return "needs a Triton that ships CUDA 13's headers"
    return None if shutil.which("gcc") else "needs gcc"


def build(folder):
    """Return the variables that put a process, and all that it starts, on the stand-in."""
    headers = header_folder()
    libraries = [Path(torch.__file__).parent / "lib" / f"lib{name}.so" for name in _TORCH_LIBRARIES]
    wanted = subprocess.run(["nm", "-Du", *libraries], capture_output=True, text=True, check=True).stdout
    names = {
        *re.findall(r"(\w+)@+libcu(?:dart|blas|fft)", wanted),
        *re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text()),
        *NVML.split(),
    }
    returned = {name: "null_gpu_product()" if PRODUCTS.fullmatch(name) else 0 for name in sorted(names)}
    stubs = (f"__attribute__((weak)) long {name}() {{ return {value}; }}" for name, value in returned.items())
    (folder / "stubs.c").write_text("\n".join(["int null_gpu_product(void);", *stubs]))
    driver = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run(["gcc", *flags, HERE / "runtime.c", folder / "stubs.c", "-ldl"], check=True)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to(driver)
    for name in _CACHES:
        (folder / name).mkdir()
    return {
        "LD_PRELOAD": str(driver),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(ROOT)]),
        # Nothing that was compiled or judged here may reach a real GPU.
        **{name: str(folder / name) for name in _CACHES},
    }


_TORCH_LIBRARIES = ("c10_cuda", "caffe2_nvrtc", "torch_cpu", "torch_cuda", "torch_python")
_CACHES = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH")
