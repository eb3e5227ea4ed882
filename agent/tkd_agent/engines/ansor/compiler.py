"""The Compiler protocol on TVM 0.19's Ansor and Relay."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Tuple

import tvm
from tvm import relay

from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.evolution import AnsorEvolution, search_task
from tkd_agent.engines.ansor.graph import executor, importing
from tkd_agent.engines.ansor.graph.functions import read_graph
from tkd_agent.engines.ansor.graph.lowering import lower_tuned, stages_between, stages_of
from tkd_agent.engines.common.compiler import TvmCompiler, Untuned
from tkd_agent.engines.common.origins import Stages
from tkd_agent.engines.common.targets import host_target
from tkd_agent.engines.installed import ANSOR
from tkd_agent.engines.protocol import ENTRY, Lowered, Task
from tkd_agent.frontend.network import Network
from tkd_agent.graph.executable import Argument, Code
from tkd_agent.graph.fused import Function, Graph
from tkd_core.hardware.device import Device
from tkd_core.records.program import Program


class AnsorCompiler(TvmCompiler):
    """This is the engine for a TVM that has Ansor. A process can make only one."""

    def __init__(self) -> None:
        importing.set_up()

    def name(self) -> str:
        return ANSOR

    def parse_target(self, text: str) -> Any:
        return tvm.target.Target(text)

    def write_target(self, target: Any) -> str:
        return str(target)

    def fuse(self, network: Network, device: Device) -> Graph[Function]:
        target = kernels.compiler_target(device)
        if device.kind == "gpu":  # under a limit, Relay fuses a residual sum elsewhere, and ResNet-18 gains three tasks
            target = tvm.target.Target({**target.export(), "max_function_args": 0})
        return read_graph(importing.fused_graph(network, target), device, network.dtype)

    def evolution(self, task: Task, device: Device) -> AnsorEvolution:
        return AnsorEvolution(task, device)

    def stages(self, function: Any) -> Optional[Stages]:
        return stages_of(function)

    def task_stages(self, task: Task) -> Optional[Stages]:
        *inputs, result = tvm.ir.load_json(task.definition)
        return stages_between(inputs, [result])

    def lower_tuned(self, function: Any, task: Task, program: Program, device: Device, name: str, stem: str) -> Lowered:
        return lower_tuned(function, task, program, device, name, stem)

    def lower_fixed(self, function: Any, device: Device, name: str, stem: str) -> Code:
        return kernels.build_code(kernels.lower_fixed(function, device, name), device, name, stem)

    def lower_trial(self, task: Task, program: Program, device: Device, stem: str) -> Code:
        module = kernels.lower_program(search_task(task, device).compute_dag, program, device, ENTRY, task.arguments)
        return kernels.build_code(module, device, ENTRY, stem)

    def lower_probe(self, tensors: List[Any], device: Device, stem: str) -> Code:
        return kernels.build_code(kernels.lower_probe(tensors, device), device, ENTRY, stem)

    def schedule_untuned(self, network: Network, device: Device) -> Untuned:
        return executor.schedule_untuned(importing.untuned_module(network), device)

    def export_for_tvm(self, network: Network, device: Device, path: str) -> None:
        target = tvm.target.Target(device.target, host=host_target() if device.kind == "gpu" else None)
        with tvm.transform.PassContext(opt_level=3):
            relay.build(importing.untuned_module(network), target).export_library(path)

    def describe_for_tvm(self, inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
        return executor.describe_for_tvm(inputs, outputs, folder)

    def attach_schedules(self, library: str, measured: List[Tuple[Task, Program, float]], device: Device) -> None:
        """Stock Ansor reads the job's own records."""
