"""The Compiler protocol on MetaSchedule and Relax."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Tuple

import tvm
from tvm import relax, te

from tkd_agent.engines.common.compiler import TvmCompiler, Untuned
from tkd_agent.engines.common.origins import Stages
from tkd_agent.engines.installed import METASCHEDULE
from tkd_agent.engines.metaschedule import kernels, targets
from tkd_agent.engines.metaschedule.database import append_database
from tkd_agent.engines.metaschedule.evolution import MetaScheduleEvolution, evolution_of
from tkd_agent.engines.metaschedule.fixed import schedule_fixed, schedule_probe
from tkd_agent.engines.metaschedule.functions import stages_of
from tkd_agent.engines.metaschedule.graph import converters, executor, importing
from tkd_agent.engines.metaschedule.graph.functions import TirFunction, read_graph
from tkd_agent.engines.metaschedule.packing import layout_of, split_packing
from tkd_agent.engines.protocol import ENTRY, Lowered, Task
from tkd_agent.frontend.network import Network
from tkd_agent.graph.executable import Argument, Code
from tkd_agent.graph.fused import Function, Graph
from tkd_core.hardware.device import Device
from tkd_core.records.program import Program


class MetaScheduleCompiler(TvmCompiler):
    """This is the engine for a TVM that has MetaSchedule and no Ansor. A process can make only one."""

    def __init__(self) -> None:
        converters.register()
        kernels.set_up()

    def name(self) -> str:
        return METASCHEDULE

    def parse_target(self, text: str) -> Any:
        return targets.parse_target(text)

    def write_target(self, target: Any) -> str:
        return targets.write_target(target)

    def fuse(self, network: Network, device: Device) -> Graph[Function]:
        module = importing.fused_graph(network, device)
        return read_graph(module, network, lambda function, name: TirFunction(function, name, device))

    def evolution(self, task: Task, device: Device) -> MetaScheduleEvolution:
        return evolution_of(task, device)

    def stages(self, function: Any) -> Optional[Stages]:
        return stages_of(function)

    def task_stages(self, task: Task) -> Optional[Stages]:
        return stages_of(tvm.ir.load_json(task.definition))

    def lower_fixed(self, function: Any, device: Device, name: str, stem: str) -> Code:
        return kernels.build_code(schedule_fixed(function, device), device, name, stem)

    def lower_tuned(self, function: Any, task: Task, program: Program, device: Device, name: str, stem: str) -> Lowered:
        """The task holds the function itself."""
        scheduled, blocks = split_packing(evolution_of(task, device).schedule(program).mod)
        layouts = {position: layout_of(block) for position, block in blocks.items()}
        return Lowered(kernels.build_code(scheduled, device, name, stem, task.arguments), layouts=layouts)

    def lower_trial(self, task: Task, program: Program, device: Device, stem: str) -> Code:
        return self.lower_tuned(None, task, program, device, ENTRY, stem).code

    def lower_probe(self, tensors: List[Any], device: Device, stem: str) -> Code:
        return kernels.build_code(schedule_probe(te.create_prim_func(tensors), device), device, ENTRY, stem)

    def schedule_untuned(self, network: Network, device: Device) -> Untuned:
        return executor.schedule_untuned(importing.untuned_module(network), network, device)

    def export_for_tvm(self, network: Network, device: Device, path: str) -> None:
        module, target = importing.imported(network), targets.stock_target(device)
        with target, tvm.transform.PassContext(opt_level=3):
            relax.build(module, target, relax_pipeline=relax.get_default_pipeline(target)).export_library(path)

    def describe_for_tvm(self, inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
        return executor.describe_for_tvm(inputs, outputs, folder)

    def attach_schedules(self, library: str, measured: List[Tuple[Task, Program, float]], device: Device) -> None:
        append_database(library, measured, device)
