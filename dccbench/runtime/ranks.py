"""The processes that train one run together."""

import atexit
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dccbench.errors import InputError, one_line
from dccbench.spec.options import DeviceType

T = TypeVar("T")

# One node may take far longer than another to stage its data or compile.
PATIENCE = timedelta(hours=1)


class LostRankError(RuntimeError):
    """A collective failed, which says only that another rank is gone."""


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRankError(f"lost contact with another rank ({one_line(error)})") from error


@dataclass(frozen=True)
class Ranks:
    """With one rank, every collective here is a no-op."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.count > 1:
            with _collective():
                dist.all_reduce(tensor)
        return tensor

    def largest(self, values: Sequence[int]) -> list[int]:
        """Agree on flags. They travel on the host, so the device does not have to catch up."""
        if self.count == 1:
            return list(values)
        flags = torch.tensor(values)
        with _collective():
            dist.all_reduce(flags, dist.ReduceOp.MAX)
        return flags.tolist()

    def from_first(self, value: T) -> T:
        box = [value]
        if self.count > 1:
            with _collective():
                dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
        return box[0]

    def copy_from_first(self, tensor: Tensor) -> None:
        if self.count > 1:
            with _collective():
                dist.broadcast(tensor, src=0)


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def own_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()


def refuse_shared_gpus(ranks: Ranks, own_uuid: str) -> None:
    """Counting would not do, since some sites show each task only its own GPU."""
    own_number = zlib.crc32(own_uuid.encode())
    gpus = set(ranks.largest([own_number if rank == ranks.rank else 0 for rank in range(ranks.count)]))
    if len(gpus) < ranks.count:
        raise InputError(f"{ranks.count} ranks share {len(gpus)} GPU(s). Start one rank for each GPU.")


@contextmanager
def join_ranks(device_type: DeviceType, meeting: str = "env://") -> Iterator[Ranks]:
    """Join the group that torchrun's environment variables describe, if they describe one."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", own_gpu())
        torch.cuda.set_device(device)
    if rank_count() == 1:
        yield Ranks(device)
        return
    # The group lasts for the process, since torchrun's store cannot serve a second one.
    atexit.unregister(_leave)
    if not dist.is_initialized():
        with _collective():
            backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
            dist.init_process_group(backend, meeting, timeout=PATIENCE)
    ranks = Ranks(device, dist.get_rank(), dist.get_world_size())
    if device_type == "cuda":
        refuse_shared_gpus(ranks, str(torch.cuda.get_device_properties(device).uuid))
    # NCCL allocates its buffers on first use. That must come before training has filled the GPU.
    ranks.add_up(torch.zeros(1, device=device))
    yield ranks
    # Not after an error: the other ranks may be in a collective, and this would wait for them.
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
