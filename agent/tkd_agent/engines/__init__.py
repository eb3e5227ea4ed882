"""The seam to the compiler. Only this package imports TVM, and only worker processes load an engine."""

from __future__ import annotations

import importlib.util
import math
from typing import Callable, Dict, List, Optional, Protocol, Tuple

import numpy as np
from msgspec import Struct

from tkd_agent.network import Network
from tkd_core.computation import Computation
from tkd_core.device import Device
from tkd_core.errors import InputError

LoadedNetwork = Callable[[Dict[str, np.ndarray]], List[np.ndarray]]


class Task(Struct, frozen=True):
    key: str
    name: str
    weight: int  # how often the network runs it
    computation: Computation
    definition: str  # from which the engine rebuilds the task in another process

    @property
    def points(self) -> int:
        """Iterations of all its loop nests: a size that needs no measurement."""
        return sum(math.prod(step.spatial + step.reduction) for step in self.computation if step.cost)


class Candidate(Struct, frozen=True):
    program: str
    score: float


class Proposal(Struct, frozen=True):
    best: List[Candidate]  # what the search ended on, best first
    sampled: List[Candidate]  # the unguided programs that it began with


class Kernel(Struct, frozen=True):
    path: str
    arguments: List[Tuple[str, List[int]]]  # element type and shape


class Engine(Protocol):
    def name(self) -> str: ...

    def describe_device(self, target: str, threads: int) -> Device: ...

    def extract_tasks(self, network: Network, device: Device) -> List[Task]: ...

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[str]:
        """Up to `count` distinct unguided programs."""

    def search(self, task: Task, device: Device, student: Optional[str], parents: List[str], seed: int) -> Proposal:
        """Evolve fresh samples and `parents`, guided by the bundle at `student`, or by chance without one."""

    def build(self, task: Task, device: Device, program: str, path: str) -> Kernel: ...

    def build_probe(self, device: Device, path: str) -> Kernel:
        """A kernel that is known to be good."""

    def time_kernel(self, kernel: Kernel, best: Optional[float]) -> List[float]: ...

    def compile(self, network: Network, device: Device, programs: Optional[List[str]], path: str) -> int:
        """Write the library, untuned if `programs` is None, and return how many of the programs it uses."""

    def load(self, path: str) -> LoadedNetwork: ...


def load_engine() -> Engine:
    remedy = "in TKD's folder, run: pip install '.[ansor]'"
    if importlib.util.find_spec("tvm") is None:
        raise InputError(f"TVM is not installed for the agent; {remedy}")
    if importlib.util.find_spec("tvm.auto_scheduler") is None:
        raise InputError(f"the installed TVM has no Ansor, the only engine that TKD drives; without that TVM, {remedy}")
    from tkd_agent.engines.ansor.engine import AnsorEngine

    return AnsorEngine()
