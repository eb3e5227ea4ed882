"""The processes that train one model together: this one alone, or all that `torchrun` started."""

from __future__ import annotations

import os
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Iterator, NamedTuple

import torch
from torch import distributed, nn

_PATIENCE = timedelta(hours=12)  # another machine may still be reading its logs


@lru_cache(maxsize=1)
def _usable_gpus() -> int:
    """Torch also counts a GPU that is too old for its kernels, or whose driver is."""
    try:
        return torch.cuda.device_count() if torch.cuda.is_available() and torch.ones(1, device="cuda").item() else 0
    except RuntimeError:
        return 0


class ProcessGroup(NamedTuple):
    """This is one process's place among those that train a model. That of rank 0 writes the files."""

    size: int = 1
    rank: int = 0
    local_rank: int = 0  # on its machine

    @classmethod
    def from_environment(cls) -> ProcessGroup:
        """Read the variables that `torchrun` sets. Without them, the process is alone."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(*(int(os.environ[name]) for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")))

    @property
    def device(self) -> torch.device:
        """The process trains on its share of the machine's GPUs, or else on the CPU."""
        gpus = _usable_gpus()
        return torch.device("cuda", self.local_rank % gpus) if gpus else torch.device("cpu")

    @contextmanager
    def assembled(self) -> Iterator[None]:
        """Connect to the other processes, for the length of the block."""
        if self.size == 1:
            yield
            return
        # NCCL refuses two processes on one GPU.
        own_gpus = int(os.environ["LOCAL_WORLD_SIZE"]) <= _usable_gpus()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if own_gpus else "gloo", timeout=_PATIENCE)
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def in_step(self, module: nn.Module) -> nn.Module:
        """Wrap a module so that its gradients are the mean of all processes'."""
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def from_leader(self, content: bytes) -> bytes:
        """Give every process the first one's `content`. It goes as a tensor, because torch would pickle an object."""
        if self.size == 1:
            return content
        length = torch.tensor(len(content))
        distributed.broadcast(length, 0)
        buffer = bytearray(content) if self.rank == 0 else bytearray(int(length))
        if buffer:
            distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return bytes(buffer)


ALONE = ProcessGroup()
