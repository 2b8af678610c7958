"""The host's memory: how much is free, a cap on growth, and how the allocator keeps what was freed."""

import ctypes
import os
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MIB = 2**20
_SAFE_SHARE = 0.9
# For a cgroup of version 2, then 1: the controller's folder, its limit, its use, and the cache it can drop.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30
_LARGEST_KEPT_BLOCK = 2**25
_OUT_OF_MEMORY = re.compile(
    "can't allocate memory|not enough memory|out of memory|OutOfMemory|bad_alloc|ALLOC(ATION)?_FAILED",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """The compiler, cuBLAS, cuDNN, cuFFT and Triton each say it in their own way, or wrap another's error."""
    if error is None:
        return False
    is_itself = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}")
    return bool(is_itself) or is_out_of_memory(error.__cause__ or error.__context__)


def free_bytes(root: Path = Path("/")) -> int:
    """Return the least that the machine, any enclosing cgroup and any SLURM allocation can still give."""
    available_kib = _number(root / "proc/meminfo", "MemAvailable:")
    if available_kib is None:
        # Outside Linux only the total is known.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return max(0, min([1024 * available_kib, *_cgroup_room(root), *_slurm_room(root)]))


@contextmanager
def capped(extra_bytes: int) -> Iterator[None]:
    """On Linux, make allocations fail once this process has grown by this much, or by what is free now."""
    used_kib = _number(Path("/proc/self/status"), "VmData:")
    if used_kib is None:
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cap = 1024 * used_kib + min(extra_bytes, int(_SAFE_SHARE * free_bytes()))
    soft = min([cap, *(limit for limit in before if limit != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_DATA, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _cgroup_room(root: Path) -> Iterator[int]:
    groups = dict(re.findall(r"^\d+:([^:]*):/(.*)", _text(root / "proc/self/cgroup"), re.MULTILINE))
    for controller, limit_file, use_file, cache_key in _CGROUP_FILES:
        own = Path(groups.get(controller, ""))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            if limit := _number(folder / limit_file):
                cache = _number(folder / "memory.stat", cache_key) or 0
                yield limit - (_number(folder / use_file) or 0) + cache


def _slurm_room(root: Path) -> Iterator[int]:
    """Some sites enforce a job's memory by polling, with no cgroup."""
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{key}", 0)) for key in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if granted_mib := per_node or per_cpu * cpus:
        yield granted_mib * MIB - 1024 * (_number(root / "proc/self/status", "VmRSS:") or 0)


def _number(path: Path, key: str = "") -> int | None:
    found = re.search(rf"^{key}\s*(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else None


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def keep_freed_memory() -> None:
    """Otherwise a CPU step pays a page fault for every page of every activation. It lasts for the process."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
