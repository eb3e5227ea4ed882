"""The Compiler protocol on MetaSchedule and Relax."""

from __future__ import annotations

from functools import partial
from typing import Any, Dict, List, Optional, Sequence, Tuple

import tvm
from tvm import relax, te

from tkd_agent.engines.common import probes
from tkd_agent.engines.common.devices import choose_device
from tkd_agent.engines.common.executor import can_drive
from tkd_agent.engines.common.targets import platform_of
from tkd_agent.engines.installed import METASCHEDULE
from tkd_agent.engines.metaschedule import kernels
from tkd_agent.engines.metaschedule.database import append_database
from tkd_agent.engines.metaschedule.evolution import evolution_of
from tkd_agent.engines.metaschedule.fixed import schedule_fixed, schedule_probe
from tkd_agent.engines.metaschedule.functions import as_argument
from tkd_agent.engines.metaschedule.graph import converters, executor, importing
from tkd_agent.engines.metaschedule.graph.plan import make_plan
from tkd_agent.engines.metaschedule.packing import pack, split_packing
from tkd_agent.engines.metaschedule.targets import parse_target, stock_target, write_target
from tkd_agent.engines.protocol import (
    Argument,
    Extraction,
    FixedKernel,
    Lowered,
    Packer,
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


class MetaScheduleCompiler:
    def __init__(self) -> None:
        converters.register()
        kernels.set_up()

    def name(self) -> str:
        return METASCHEDULE

    def describe_device(self, target: str, threads: int, gpu: Optional[Limits] = None) -> Device:
        return choose_device(target, threads, gpu, parse_target, write_target)

    def platform(self, device: Device) -> Platform:
        return platform_of(device)

    def extract(self, network: Network, device: Device) -> Extraction:
        return make_plan(importing.fused_graph(network, device), network, device, Artifacts.beside(network, device))

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[str]:
        return strategy.sample(evolution_of(task, device), count, seed)

    def search(self, task: Task, device: Device, student: Optional[str], request: SearchRequest) -> Proposal:
        cost_model = strategy.student_model(task, device, student)
        return strategy.propose(evolution_of(task, device), cost_model, request)

    def build(self, task: Task, device: Device, program: str, path: str) -> TrialLibrary:
        function, _ = split_packing(evolution_of(task, device).schedule(program).mod)
        arguments = [as_argument(each, argument.constant) for each, argument in zip(function.params, task.arguments)]
        return kernels.build_kernel(function, arguments, device, path)

    def build_fixed(self, fixed: FixedKernel, device: Device, path: str) -> TrialLibrary:
        function = schedule_fixed(tvm.ir.load_json(fixed.definition), device)
        return kernels.build_kernel(function, fixed.arguments, device, path)

    def build_probes(self, device: Device, path: str) -> Probes:
        def build(tensors: List[Any], arguments: Sequence[Argument], path: str) -> TrialLibrary:
            return kernels.build_kernel(schedule_probe(te.create_prim_func(tensors), device), arguments, device, path)

        return probes.build_probes(device, path, build)

    def lower(self, function: str, tuned: Optional[Tuple[Task, str]], device: Device, name: str, stem: str) -> Lowered:
        if not tuned:
            return Lowered(kernels.build_code(schedule_fixed(tvm.ir.load_json(function), device), device, name, stem))
        task, program = tuned
        scheduled, blocks = split_packing(evolution_of(task, device).schedule(program).mod)
        packers: Dict[int, Packer] = {position: partial(pack, block=block) for position, block in blocks.items()}
        return Lowered(kernels.build_code(scheduled, device, name, stem), packers=packers)

    def lower_untuned(self, network: Network, device: Device, stem: str) -> Executable:
        return executor.lower_untuned(importing.untuned_module(network), network, device, stem)

    def runs_by_itself(self, device: Device) -> bool:
        return can_drive(device)

    def export_for_tvm(self, network: Network, device: Device, path: str) -> None:
        module, target = importing.imported(network), stock_target(device)
        with target, tvm.transform.PassContext(opt_level=3):
            relax.build(module, target, relax_pipeline=relax.get_default_pipeline(target)).export_library(path)

    def describe_for_tvm(self, inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
        return executor.describe_for_tvm(inputs, outputs, folder)

    def attach_schedules(self, library: str, measured: List[Tuple[Task, str, float]], device: Device) -> None:
        append_database(library, measured, device)
