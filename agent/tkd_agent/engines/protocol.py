"""The seam to the compiler. Only this package imports TVM, and only worker processes load an engine."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Dict, List, NamedTuple, Optional, Protocol, Set, Tuple

from msgspec import Struct

from tkd_agent.engines.installed import ANSOR, import_tvm, installed_engine
from tkd_agent.frontend.network import Network
from tkd_agent.graph.executable import Argument, Code, Executable, Platform
from tkd_agent.graph.fused import Function, Graph
from tkd_agent.graph.packing import Layout
from tkd_agent.runtime.binding import Limits
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation
from tkd_core.records.program import Program

if TYPE_CHECKING:
    from tkd_agent.search.strategy import Evolution

ENTRY = "tkd_kernel"  # the function in a TrialLibrary's library

Timing = Tuple[Program, float]  # with its latency in seconds


class NeedsTvm(Exception):
    """The network has a step that only TVM's own runtime can take."""


class Task(Struct, frozen=True, cache_hash=True):
    """A fused function with a reduction, whose schedule is searched. Layers that compute the same share one."""

    key: str
    name: str
    computation: Computation
    arguments: Tuple[Argument, ...]
    tiled: bool  # its programs can be written from a Tiling
    fill: float  # the share of the device's arithmetic that its shape lets a program use
    definition: str  # from which the engine rebuilds the task in another process

    @property
    def points(self) -> int:
        """This counts the iterations of all its loop nests, which is a size that needs no measurement."""
        return sum(math.prod(step.spatial + step.reduction) for step in self.computation if step.cost)

    @property
    def operations(self) -> int:
        """This counts the multiplications and additions of its reductions."""
        return 2 * sum(math.prod(nest.spatial + nest.reduction) for nest in self.computation if nest.reduction)


class FixedKernel(Struct, frozen=True):
    """A kernel with one fixed schedule, such as a Winograd transform. It is timed, and not tuned."""

    key: str
    arguments: Tuple[Argument, ...]
    definition: str


class Algorithm(Struct, frozen=True):
    """One algorithm for some layers: how often it runs each task and fixed kernel, by key."""

    name: str
    tasks: Dict[str, int]
    fixed_kernels: Dict[str, int]


class Extraction(Struct, frozen=True):
    """What there is to decide about a network."""

    tasks: List[Task]
    fixed_kernels: List[FixedKernel]
    groups: Dict[str, List[Algorithm]]  # the plainest algorithm first
    kernels: int  # distinct ones in the whole network, tuned or not
    weight_bytes: int

    def count_tasks(self, decision: Decision) -> int:
        """Counts the tasks of the chosen algorithms. A layer that keeps its fixed schedule counts its direct one's."""
        tasks: Set[str] = set()
        for group, algorithms in self.groups.items():
            chosen = next(each for each in algorithms if each.name == decision.algorithms[group])
            tasks.update(chosen.tasks or algorithms[0].tasks)
        return len(tasks)


class Decision(Struct, frozen=True):
    """What the search has chosen. A group that it leaves out is direct, and a task has its fixed schedule."""

    algorithms: Dict[str, str]  # by layer group
    programs: Dict[str, Program]  # by task
    seconds: Dict[str, float] = {}  # of those that were measured
    chains: bool = True  # a CPU's kernels run by bands of rows, where that is expected to pay


class SourceSchedule(Struct, frozen=True):
    """A good program of another task, or from another device."""

    computation: Computation
    program: Program
    vector_bytes: int


class SearchRequest(Struct, frozen=True):
    """What one round of search starts from, and how far it looks."""

    parents: List[Program] = []  # the fastest measured programs, best first
    measured: List[Program] = []
    sources: List[SourceSchedule] = []
    descend: bool = False
    evolve: bool = False
    prune: bool = True  # leave out near-duplicates, and unrollings that only cost compile time
    wanted: int = 7  # programs that will be measured
    seed: int = 0
    timings: List[Timing] = []  # by which the student's scores are corrected


class Candidate(Struct, frozen=True):
    """A program that has a score, and has not been measured."""

    program: Program
    score: float
    origin: str  # for the report


class Proposal(Struct, frozen=True):
    """What one round of search has found for one task."""

    best: List[Candidate]  # unmeasured, in the order in which they are worth measuring
    sampled: List[Candidate]  # unguided programs


class TrialLibrary(Struct, frozen=True):
    """A library of one kernel and the runtime, which can be timed."""

    path: str
    arguments: Tuple[Argument, ...]
    gpu: bool = False


class Probes(Struct, frozen=True):
    """Kernels that are known to be good, each of which meets one limit of the device."""

    arithmetic: TrialLibrary
    operations: int  # of that kernel
    streaming: TrialLibrary  # reads weights
    copying: TrialLibrary  # reads and writes activations


class Lowered(NamedTuple):
    """A kernel for a network's library."""

    code: Code
    positions: Optional[List[int]] = None  # of its inputs among the function's, if they are in another order
    layouts: Dict[int, Layout] = {}  # noqa: RUF012 (of the weights that it takes packed, by their positions)


class Compiler(Protocol):
    """What the agent asks of TVM. A compiler writes kernels, and never runs one: the runtime does.

    Its methods run in a builder. `common/compiler.py` has those that are the same for both engines.
    """

    def name(self) -> str:
        """Returns the engine's name, as results and records give it."""

    def describe_device(self, target: str, threads: int, gpu: Optional[Limits] = None) -> Device:
        """Turns the user's --target into a Device. `gpu` is what the driver says, for a target that has one."""

    def platform(self, device: Device) -> Platform:
        """Returns what the runtime must know of the device's kernels."""

    def fuse(self, network: Network, device: Device) -> Graph[Function]:
        """Imports the network, and runs the graph's passes. It raises InputError for a model that TVM cannot take."""

    def evolution(self, task: Task, device: Device) -> Evolution:
        """Returns the engine's own search on one task."""

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[Program]:
        """Draws up to `count` distinct programs with no cost model."""

    def search(self, task: Task, device: Device, student: Optional[str], request: SearchRequest) -> Proposal:
        """Does one round of search, guided by the bundle at the path `student`, or by chance without one."""

    def build(self, task: Task, device: Device, program: Program, path: str) -> TrialLibrary:
        """Builds one program into a library at `path`, for the runner to time."""

    def build_fixed(self, fixed: FixedKernel, device: Device, path: str) -> TrialLibrary:
        """Does the same for a kernel with a fixed schedule."""

    def build_probes(self, device: Device, path: str) -> Probes:
        """Builds the kernels that show the device's peak. Their paths begin with `path`."""

    def lower(
        self, function: str, tuned: Optional[Tuple[Task, Program]], device: Device, name: str, stem: str
    ) -> Lowered:
        """Compiles one of a plan's functions as the kernel `name`, with its task's program or else its fixed schedule.

        The paths of the files that it writes begin with `stem`.
        """

    def lower_untuned(self, network: Network, device: Device, stem: str) -> Executable:
        """Compiles the whole network with TVM's own passes and schedules. It may raise NeedsTvm."""

    def runs_by_itself(self, device: Device) -> bool:
        """Says whether TVM's own runtime can drive the device."""

    def export_for_tvm(self, network: Network, device: Device, path: str) -> None:
        """Writes the untuned library as stock TVM would, for a network that needs TVM's runtime."""

    def describe_for_tvm(self, inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
        """Writes the files which, linked into a native library, let TVM's executor load it and call the runtime."""

    def attach_schedules(self, library: str, measured: List[Tuple[Task, Program, float]], device: Device) -> None:
        """Adds the programs, each with its seconds, to the library's archive, if stock TVM has a use for them."""


@lru_cache  # it registers operators, which a process can do once
def load_compiler() -> Compiler:
    """Imports TVM, and returns the engine that suits it."""
    name = installed_engine()
    import_tvm()
    if name == ANSOR:
        from tkd_agent.engines.ansor.compiler import AnsorCompiler

        return AnsorCompiler()
    from tkd_agent.engines.metaschedule.compiler import MetaScheduleCompiler

    return MetaScheduleCompiler()
