"""What a first run trips on. Each check returns what it saw, or raises."""

import multiprocessing
import os
import shutil
import subprocess
import sysconfig
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import submitit
import torch

from dccbench.doctor.isolation import CheckError, started
from dccbench.records import lock
from dccbench.records.doctor import Machine
from dccbench.records.folder import LOCK
from dccbench.runtime import hardware
from dccbench.runtime.ranks import join_ranks
from dccbench.spec.options import DeviceType
from dccbench.training.fast_paths import this_machine

RANKS_LIMIT_S = 180
LOCK_LIMIT_S = 30
GIB = 2**30
# The variable that names each, and the programs that Triton and Inductor look for without it.
_COMPILERS = {"C": ("CC", ("gcc", "clang")), "C++": ("CXX", ("g++",))}


def check_torch(requested: DeviceType | None) -> tuple[Machine, int]:
    """Return the machine, and how many GPUs it has."""
    device = torch.device(hardware.choose_device(requested))
    # A launch would train on the CPU, since this torch does not see the GPU at all.
    if not requested and device.type == "cpu" and _driver_sees_a_gpu():
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise CheckError(f"torch {torch.__version__} {build}, and cannot use this machine's GPU")
    _check_product(device)
    return this_machine(device), torch.cuda.device_count() if device.type == "cuda" else 0


def _check_product(device: torch.device) -> None:
    ones = torch.ones(8, 8, device=device)
    if (total := (ones @ ones).sum().item()) != 8**3:
        raise CheckError(f"a matrix product added up to {total}, not {8**3}")


def _driver_sees_a_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout


def check_compilers(device: DeviceType) -> str:
    """Triton builds its launchers in C, and Inductor writes a CPU's kernels in C++."""
    return ", ".join(map(_build_with, ["C"] if device == "cuda" else _COMPILERS))


def _build_with(language: str) -> str:
    variable, usual = _COMPILERS[language]
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        raise CheckError(f"no {language} compiler: {' or '.join(names)} was not found")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-o", f"{folder}/probe.so"]
        done = subprocess.run(
            [program, *flags, "-x", language.lower(), "-"],
            input="#include <Python.h>\n",
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode:
        complaint = done.stderr.strip().partition("\n")[0] or f"status {done.returncode}"
        raise CheckError(f"{program} cannot build a Python extension: {complaint}")
    return program


def check_local_ranks(device: DeviceType, count: int) -> str:
    """They meet through a file, since torch's own store would listen on every interface."""

    def one_rank(rank: int, meeting: Path) -> str:
        os.environ.update(WORLD_SIZE=str(count), LOCAL_RANK=str(rank))
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        return _add_up(device, f"file://{meeting}?rank={rank}&world_size={count}")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as ranks:
        answers = [
            ranks.enter_context(started(partial(one_rank, rank, Path(folder, "ranks")), RANKS_LIMIT_S))
            for rank in range(count)
        ]
        (agreed,) = {answer() for answer in answers}
    return f"{agreed} on this machine"


def check_job_ranks(device: DeviceType) -> str:
    """Every rank of the job calls this."""
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    return f"{_add_up(device, 'env://')} on {submitit.JobEnvironment().num_nodes} node(s)"


def _add_up(device: DeviceType, meeting: str) -> str:
    with join_ranks(device, meeting) as ranks:
        total = ranks.add_up(torch.tensor([ranks.rank + 1.0], device=ranks.device)).item()
    if total != (expected := ranks.count * (ranks.count + 1) / 2):
        raise CheckError(f"an all-reduce gave {total:g}, not {expected:g}")
    return f"{ranks.count} ranks agree on a sum"


def check_locks(out: Path) -> str:
    is_taken = multiprocessing.get_context("fork").Event()

    def rival(path: Path) -> bool:
        is_taken.wait()
        with lock.hold(path) as acquired:
            return acquired

    with tempfile.TemporaryDirectory(prefix=".dccbench-", dir=_existing(out)) as folder:
        path = Path(folder, LOCK)
        # The rival starts first, or it would inherit the knowledge that the lock is held.
        with started(partial(rival, path), LOCK_LIMIT_S) as answer, lock.hold(path) as acquired:
            is_taken.set()
            if (holders := acquired + answer()) != 1:
                raise CheckError(f"{holders} of 2 processes got one lock in {_existing(out)}")
    return f"a lock in {_existing(out)} keeps a second process out"


def check_disk(out: Path, needed_bytes: int) -> str:
    free = shutil.disk_usage(_existing(out)).free
    seen = f"{free / GIB:,.1f} GiB free in {_existing(out)}"
    if free < needed_bytes:
        raise CheckError(f"{seen}, where runs may need {needed_bytes / GIB:,.1f}")
    return seen


def _existing(out: Path) -> Path:
    return next(folder for folder in (out, *out.parents) if folder.exists())
