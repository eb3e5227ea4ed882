"""The files that are slow to make from a network. They stay in the job's folder, for a run that resumes."""

from __future__ import annotations

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Callable, Mapping

import msgspec
import numpy as np
from msgspec import Struct

import tkd_agent
import tkd_core
from tkd_agent.engines.installed import tvm_version
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.weights import write_array
from tkd_agent.graph.plan import Plan
from tkd_core.hardware.device import Device
from tkd_core.system.files import write_file


class Artifacts(Struct, frozen=True):
    """The planner writes the plan and the weights, and the assembler reads them. All paths begin with `stem`."""

    stem: str

    @classmethod
    def beside(cls, network: Network, device: Device) -> Artifacts:
        """The name holds all that the files depend on besides the model, so a stale one is never taken."""
        limits = device.vector_bytes, device.l2_bytes, device.max_threads, device.shared_bytes, device.multiprocessors
        made_for = device.target, device.platform, limits, network.dtype
        digest = hashlib.sha256(msgspec.json.encode([made_for, tvm_version(), source_digest()]))
        return cls(f"{network.path}.{digest.hexdigest()[:12]}")

    def path(self, suffix: str) -> Path:
        return Path(f"{self.stem}.{suffix}")

    @property
    def plan(self) -> Path:
        return self.path("plan.json")

    @property
    def weights(self) -> Path:
        return self.path("weights")

    def write(self, plan: Plan, weights: Mapping[int, Callable[[], np.ndarray]]) -> None:
        """The plan comes last and whole, so that it never stands beside weights that are not."""
        with self.weights.open("wb") as file:
            for tensor, read in weights.items():
                plan.stored[tensor] = file.tell()
                write_array(file, read())
        write_file(self.plan, msgspec.json.encode(plan))

    def read_plan(self) -> Plan:
        """A builder asks for it at every kernel, so it is decoded again only when the file has changed."""
        return _decode_plan(self.plan, self.plan.stat().st_mtime_ns)

    def read_weight(self, tensor: int) -> np.ndarray:
        """Maps one constant tensor of the plan, or makes it from the weight that an algorithm transforms."""
        plan = self.read_plan()
        wanted = plan.tensors[tensor]
        if transform := plan.transformed.get(tensor):
            return transform.apply(self.read_weight(transform.source), wanted.shape)
        if not wanted.size:  # which cannot be mapped
            return np.zeros(wanted.shape, wanted.dtype)
        content = np.memmap(self.weights, np.uint8, "r", plan.stored[tensor], wanted.size)
        return np.asarray(content).view(wanted.dtype).reshape(wanted.shape)


@lru_cache(maxsize=1)
def _decode_plan(path: Path, written: int) -> Plan:
    return msgspec.json.decode(path.read_bytes(), type=Plan)


@lru_cache(maxsize=1)
def source_digest() -> str:
    """This stands for TKD's version, whose number does not change with each commit that a user may pull."""
    digest = hashlib.sha256()
    for package in (tkd_agent, tkd_core):
        for file in sorted(Path(package.__path__[0]).rglob("*")):
            if file.suffix in (".py", ".c", ".h", ".cuh"):
                digest.update(file.read_bytes())
    return digest.hexdigest()
