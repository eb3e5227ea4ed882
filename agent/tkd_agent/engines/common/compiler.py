"""The half of the Compiler protocol that is the same for both engines, on the few steps that each must supply."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tvm

from tkd_agent.copies.pattern import bands_of, copy_footprint
from tkd_agent.copies.source import compile_copy
from tkd_agent.engines.common.code import Build, compile_written, generate
from tkd_agent.engines.common.devices import choose_device
from tkd_agent.engines.common.executor import can_drive
from tkd_agent.engines.common.formulas import formula_of
from tkd_agent.engines.common.operators import probes
from tkd_agent.engines.common.origins import Stages, origins_of
from tkd_agent.engines.common.targets import platform_of
from tkd_agent.engines.protocol import ENTRY, FixedKernel, Lowered, Probes, Proposal, SearchRequest, Task, TrialLibrary
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.progress import announce
from tkd_agent.gpu.formula import Formula, decode_formula
from tkd_agent.gpu.kernels import fixed_source, tiled_source
from tkd_agent.graph.emit import write_trial
from tkd_agent.graph.executable import Argument, Code, Executable, Label, Platform, Step
from tkd_agent.graph.fused import Graph
from tkd_agent.runtime.binding import Limits
from tkd_agent.search import cost_model
from tkd_agent.search.guide import search_round
from tkd_agent.search.spaces import space_of
from tkd_agent.search.strategy import Evolution
from tkd_core.hardware.device import Device
from tkd_core.records.program import Program
from tkd_core.system.garbage import without_collection


class Untuned(NamedTuple):
    """A network after TVM's own passes and schedules."""

    graph: Graph[Optional[str]]  # each call names a function of the module, or none for a reshape
    build: Build  # builds that module
    operators: Dict[str, str]  # the name of each function's operators


class TvmCompiler(ABC):
    """An engine adds import and lowering to this. `Compiler` says what each public method does."""

    @abstractmethod
    def parse_target(self, text: str) -> Any:
        """Returns TVM's target for text such as `llvm -mcpu=znver4`."""

    @abstractmethod
    def write_target(self, target: Any) -> str:
        """Returns the text of a target, as records hold it."""

    @abstractmethod
    def evolution(self, task: Task, device: Device) -> Evolution:
        """Returns the engine's own search on one task."""

    @abstractmethod
    def stages(self, function: Any) -> Optional[Stages]:
        """Returns the expression of each of a fused function's tensors, if it has such a form."""

    @abstractmethod
    def task_stages(self, task: Task) -> Optional[Stages]:
        """Does the same for a task, whose inputs come in the order of its arguments."""

    @abstractmethod
    def lower_tuned(self, function: Any, task: Task, program: Program, device: Device, name: str, stem: str) -> Lowered:
        """Compiles a fused function with a program of its task."""

    @abstractmethod
    def lower_fixed(self, function: Any, device: Device, name: str, stem: str) -> Code:
        """Compiles a fused function with a schedule that needs no search."""

    @abstractmethod
    def lower_trial(self, task: Task, program: Program, device: Device, stem: str) -> Code:
        """Compiles one program as the kernel ENTRY, through the same passes as `lower_tuned`."""

    @abstractmethod
    def lower_probe(self, tensors: List[Any], device: Device, stem: str) -> Code:
        """Schedules a probe's input and result, and compiles them as the kernel ENTRY."""

    @abstractmethod
    def schedule_untuned(self, network: Network, device: Device) -> Untuned:
        """Runs TVM's own passes on the whole network, up to where it would pack the result for its executor."""

    def describe_device(self, target: str, threads: int, gpu: Optional[Limits] = None) -> Device:
        return choose_device(target, threads, gpu, self.parse_target, self.write_target)

    def platform(self, device: Device) -> Platform:
        return platform_of(device)

    def runs_by_itself(self, device: Device) -> bool:
        return can_drive(device)

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[Program]:
        np.random.seed(seed)  # for the scores of chance
        return space_of(task.computation, device, task.tiled).sample(self.evolution(task, device), count, seed)

    @without_collection()
    def search(self, task: Task, device: Device, student: Optional[str], request: SearchRequest) -> Proposal:
        np.random.seed(request.seed)
        space = space_of(task.computation, device, task.tiled)
        guide = cost_model.student_at(student, task, device) if student else None
        return search_round(space, self.evolution(task, device), guide, request)

    def build(self, task: Task, device: Device, program: Program, path: str) -> TrialLibrary:
        """A packed weight has another shape and the same size, and a kernel does not look at its arguments' shapes."""
        code = _written(_task_formula(self, task), (task, program), device, path) if device.kind == "gpu" else None
        code = code or self.lower_trial(task, program, device, path)
        return _link_trial(code, task.arguments, device, path, task.operations)

    def build_fixed(self, fixed: FixedKernel, device: Device, path: str) -> TrialLibrary:
        return _link_trial(self.lower(fixed.definition, None, device, ENTRY, path).code, fixed.arguments, device, path)

    def build_probes(self, device: Device, path: str) -> Probes:
        def build(tensors: List[Any], arguments: Sequence[Argument], path: str, operations: int) -> TrialLibrary:
            return _link_trial(self.lower_probe(tensors, device, path), arguments, device, path, operations)

        return probes.build_probes(device, path, build)

    def lower(
        self, function: str, tuned: Optional[Tuple[Task, Program]], device: Device, name: str, stem: str
    ) -> Lowered:
        if device.kind == "gpu" and (code := _written(_formula(self, function), tuned, device, stem)):
            return Lowered(code)
        fused = tvm.ir.load_json(function)
        if tuned:
            return self.lower_tuned(fused, *tuned, device, name, stem)
        copy = self._lower_copy(fused, device, name, stem) if device.kind == "cpu" else None
        return Lowered(copy or self.lower_fixed(fused, device, name, stem))

    def _lower_copy(self, function: Any, device: Device, name: str, stem: str) -> Optional[Code]:
        stages = self.stages(function)
        origins = origins_of(stages) if stages else None
        results = list(filter(None, map(bands_of, origins or ())))
        if not stages or not origins or len(results) < len(origins):
            return None
        inputs, element_bytes = len(stages.inputs), np.dtype(stages.inputs[0][1].dtype).itemsize
        code = compile_copy(results, inputs, element_bytes, name, stem, platform_of(device).instructions)
        return code._replace(footprint=copy_footprint(origins, results, inputs, element_bytes))

    def lower_untuned(self, network: Network, device: Device, stem: str) -> Executable:
        graph, build, operators = self.schedule_untuned(network, device)
        names = list(dict.fromkeys(name for name, _, _ in graph.calls if name))
        announce(f"compiling {len(names)} kernels")
        codes = dict(zip(names, generate(build, names, device, stem))) if names else {}
        steps = [
            Step(codes[name], inputs, outputs, Label(operators[name], graph.anchors.get(outputs[0], ())))
            if name
            else Step(None, inputs, outputs)
            for name, inputs, outputs in graph.calls
        ]
        return network.executable(graph.tensors, graph.inputs, graph.outputs, steps, lambda n: graph.weights[n]())


@lru_cache(maxsize=64)
def _formula(compiler: TvmCompiler, function: str) -> Optional[Formula]:
    return decode_formula(function) or formula_of(compiler.stages(tvm.ir.load_json(function)))


@lru_cache(maxsize=64)
def _task_formula(compiler: TvmCompiler, task: Task) -> Optional[Formula]:
    return formula_of(compiler.task_stages(task)) if task.tiled else None


def _written(
    formula: Optional[Formula], tuned: Optional[Tuple[Task, Program]], device: Device, stem: str
) -> Optional[Code]:
    """TKD writes a GPU's tilings and most of its fixed kernels itself. Anything else is TVM's to lower."""
    if tuned is None:
        source = fixed_source(formula, device)
    else:
        task, program = tuned
        source = tiled_source(formula, task.computation, program, device) if formula and task.tiled else None
    return compile_written(source, device, stem) if source else None


def _link_trial(
    code: Code, arguments: Sequence[Argument], device: Device, path: str, operations: int = 0
) -> TrialLibrary:
    """The library takes the place of the code's own file."""
    write_trial(code, arguments, platform_of(device), Path(path), operations=operations)
    os.unlink(code.path)
    return TrialLibrary(path, tuple(arguments), gpu=device.kind == "gpu")
