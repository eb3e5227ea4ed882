"""The seam to the compiler. Only this package imports TVM, and only worker processes load an engine."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Callable, Dict, List, Optional, Protocol, Tuple

import numpy as np
from msgspec import Struct

from tkd_agent.engines.installed import ANSOR, import_tvm, installed_engine
from tkd_agent.network import Network
from tkd_core.computation import Computation
from tkd_core.device import Device

ENTRY = "tkd_kernel"  # the function in a Kernel's library
UNTILED_FILL = 0.1  # a guess, for a Task with no tilings

LoadedNetwork = Callable[[Dict[str, np.ndarray]], List[np.ndarray]]


class Argument(Struct, frozen=True, array_like=True):
    dtype: str
    shape: Tuple[int, ...]
    constant: bool = False

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Task(Struct, frozen=True, cache_hash=True):
    key: str
    name: str
    computation: Computation
    arguments: Tuple[Argument, ...]
    tiled: bool  # its programs can be written from a Tiling
    fill: float  # the share of the device's arithmetic that its shape lets a program use
    definition: str  # from which the engine rebuilds the task in another process

    @property
    def points(self) -> int:
        """Iterations of all its loop nests: a size that needs no measurement."""
        return sum(math.prod(step.spatial + step.reduction) for step in self.computation if step.cost)

    @property
    def operations(self) -> int:
        """The multiplications and additions of its reductions."""
        return 2 * sum(math.prod(nest.spatial + nest.reduction) for nest in self.computation if nest.reduction)


class Fixture(Struct, frozen=True):
    """A kernel with one fixed schedule, such as a Winograd transform. It is timed, and not tuned."""

    key: str
    arguments: Tuple[Argument, ...]
    definition: str


class Way(Struct, frozen=True):
    """One way to compute some layers: how often it runs each task and fixture, by key."""

    name: str
    tasks: Dict[str, int]
    fixtures: Dict[str, int]


class Extraction(Struct, frozen=True):
    """What there is to decide about a network."""

    tasks: List[Task]
    fixtures: List[Fixture]
    choices: Dict[str, List[Way]]  # the plainest way first
    kernels: int  # distinct ones in the whole network, tuned or not
    weight_bytes: int


class Decision(Struct, frozen=True):
    ways: Dict[str, str]  # by choice
    programs: Dict[str, str]  # by task
    seconds: Dict[str, float] = {}  # of those that were measured


class Donor(Struct, frozen=True):
    """A good program of another task, or from another device."""

    computation: Computation
    program: str
    vector_bytes: int


class Leads(Struct, frozen=True):
    """What one round of search starts from, and how far it looks."""

    parents: List[str] = []  # the fastest measured programs, best first
    measured: List[str] = []
    donors: List[Donor] = []
    descend: bool = False
    evolve: bool = False
    frugal: bool = True  # leave out near-duplicates, and unrollings that only cost compile time
    wanted: int = 7  # programs that will be measured
    seed: int = 0


class Candidate(Struct, frozen=True):
    program: str
    score: float
    origin: str  # for the report


class Proposal(Struct, frozen=True):
    best: List[Candidate]  # unmeasured, in the order in which they are worth measuring
    sampled: List[Candidate]  # unguided programs


class Kernel(Struct, frozen=True):
    path: str
    arguments: Tuple[Argument, ...]
    gpu: bool = False


class Probes(Struct, frozen=True):
    """Kernels that are known to be good, each of which meets one limit of the device."""

    arithmetic: Kernel
    operations: int  # of that kernel
    streaming: Kernel  # reads weights
    copying: Kernel  # reads and writes activations


class Engine(Protocol):
    def name(self) -> str: ...

    def is_sound(self) -> bool:
        """False once a failure has left this process unable to run anything."""

    def describe_device(self, target: str, threads: int) -> Device: ...

    def extract(self, network: Network, device: Device) -> Extraction: ...

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[str]:
        """Up to `count` distinct unguided programs."""

    def search(self, task: Task, device: Device, student: Optional[str], leads: Leads) -> Proposal:
        """Guided by the bundle at `student`, or by chance without one."""

    def build(self, task: Task, device: Device, program: str, path: str) -> Kernel: ...

    def build_fixture(self, fixture: Fixture, device: Device, path: str) -> Kernel: ...

    def build_probes(self, device: Device, path: str) -> Probes:
        """Their paths begin with `path`."""

    def time_kernels(self, kernels: List[Kernel], footprint: int, race: bool) -> List[List[float]]:
        """Seconds a call. They take turns, and in a `race` the slower ones drop out early.

        A kernel meets its weights again only after `footprint` bytes of other weights, as it would in the network.
        """

    def compile(self, network: Network, device: Device, decision: Optional[Decision], path: str) -> int:
        """Write the library, untuned if there is no `decision`. Returns how many of its programs were applied."""

    def load(self, path: str) -> LoadedNetwork: ...


@lru_cache  # it registers operators, which a process can do once
def load_engine() -> Engine:
    name = installed_engine()
    import_tvm()
    if name == ANSOR:
        from tkd_agent.engines.ansor.engine import AnsorEngine

        return AnsorEngine()
    from tkd_agent.engines.metaschedule.engine import MetaScheduleEngine

    return MetaScheduleEngine()
