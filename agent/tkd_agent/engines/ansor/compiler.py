"""The Compiler protocol on TVM 0.19's Ansor and Relay."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Sequence, Tuple

import tvm
from tvm import relay

from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.cost_model import read_state
from tkd_agent.engines.ansor.evolution import AnsorEvolution, search_task
from tkd_agent.engines.ansor.graph import executor, importing
from tkd_agent.engines.ansor.graph.lowering import lower_tuned
from tkd_agent.engines.ansor.graph.plan import make_plan
from tkd_agent.engines.ansor.graph.tasks import packs
from tkd_agent.engines.common import probes
from tkd_agent.engines.common.devices import choose_device
from tkd_agent.engines.common.executor import can_drive
from tkd_agent.engines.common.targets import host_target, platform_of
from tkd_agent.engines.protocol import (
    ENTRY,
    Argument,
    Extraction,
    FixedKernel,
    Lowered,
    Probes,
    Proposal,
    SearchRequest,
    Task,
    TrialLibrary,
)
from tkd_agent.frontend.network import Network
from tkd_agent.graph.executable import Executable, Platform
from tkd_agent.graph.plan import Artifacts
from tkd_agent.runtime.binding import Limits
from tkd_agent.search import strategy
from tkd_core.hardware.device import Device


class AnsorCompiler:
    def __init__(self) -> None:
        importing.set_up()

    def name(self) -> str:
        return "ansor"

    def describe_device(self, target: str, threads: int, gpu: Optional[Limits] = None) -> Device:
        return choose_device(target, threads, gpu, tvm.target.Target, str)

    def platform(self, device: Device) -> Platform:
        return platform_of(device)

    def extract(self, network: Network, device: Device) -> Extraction:
        target = kernels.compiler_target(device)
        if device.kind == "gpu":  # under a limit, Relay fuses a residual sum elsewhere, and ResNet-18 gains three tasks
            target = tvm.target.Target({**target.export(), "max_function_args": 0})
        graph = importing.fused_graph(network, target)
        return make_plan(graph, device, network.dtype, Artifacts.beside(network, device))

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[str]:
        return strategy.sample(AnsorEvolution(task, device), count, seed)

    def search(self, task: Task, device: Device, student: Optional[str], request: SearchRequest) -> Proposal:
        return strategy.propose(AnsorEvolution(task, device), strategy.student_model(task, device, student), request)

    def build(self, task: Task, device: Device, program: str, path: str) -> TrialLibrary:
        dag, state = search_task(task, device).compute_dag, read_state(program)
        module, tensors = kernels.lower_program(dag, state, packs(task.computation), device, ENTRY)
        arguments = [Argument(a.dtype, tuple(map(int, t.shape)), a.constant) for a, t in zip(task.arguments, tensors)]
        return kernels.build_kernel(module, arguments, device, path)

    def build_fixed(self, fixed: FixedKernel, device: Device, path: str) -> TrialLibrary:
        module = kernels.lower_fixed(tvm.ir.load_json(fixed.definition), device, ENTRY)
        return kernels.build_kernel(module, fixed.arguments, device, path)

    def build_probes(self, device: Device, path: str) -> Probes:
        def build(tensors: List[Any], arguments: Sequence[Argument], path: str) -> TrialLibrary:
            return kernels.build_kernel(kernels.lower_probe(tensors, device), arguments, device, path)

        return probes.build_probes(device, path, build)

    def lower(self, function: str, tuned: Optional[Tuple[Task, str]], device: Device, name: str, stem: str) -> Lowered:
        fused = tvm.ir.load_json(function)
        if tuned:
            return lower_tuned(fused, tuned[1], device, name, stem)
        return Lowered(kernels.build_code(kernels.lower_fixed(fused, device, name), device, name, stem))

    def lower_untuned(self, network: Network, device: Device, stem: str) -> Executable:
        return executor.lower_untuned(importing.untuned_module(network), network, device, stem)

    def runs_by_itself(self, device: Device) -> bool:
        return can_drive(device)

    def export_for_tvm(self, network: Network, device: Device, path: str) -> None:
        target = tvm.target.Target(device.target, host=host_target() if device.kind == "gpu" else None)
        with tvm.transform.PassContext(opt_level=3):
            relay.build(importing.untuned_module(network), target).export_library(path)

    def describe_for_tvm(self, inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
        return executor.describe_for_tvm(inputs, outputs, folder)

    def attach_schedules(self, library: str, measured: List[Tuple[Task, str, float]], device: Device) -> None:
        """Stock Ansor reads the job's own records."""
