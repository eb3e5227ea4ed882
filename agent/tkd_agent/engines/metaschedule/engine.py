"""The Engine protocol on MetaSchedule and Relax."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Sequence

import numpy as np
import tvm
from tvm import relax, te

from tkd_agent.engines import (
    Argument,
    Decision,
    Extraction,
    Fixture,
    Kernel,
    Leads,
    LoadedNetwork,
    Probes,
    Proposal,
    Task,
)
from tkd_agent.engines.installed import METASCHEDULE
from tkd_agent.engines.metaschedule import kernels
from tkd_agent.engines.metaschedule.database import append_database
from tkd_agent.engines.metaschedule.evolution import evolution_of
from tkd_agent.engines.metaschedule.fixed import schedule_fixed, schedule_probe
from tkd_agent.engines.metaschedule.functions import as_argument
from tkd_agent.engines.metaschedule.graph import converters, importing
from tkd_agent.engines.metaschedule.graph.assembly import assemble
from tkd_agent.engines.metaschedule.graph.plan import make_plan
from tkd_agent.engines.metaschedule.packing import split_packing
from tkd_agent.engines.metaschedule.targets import parse_target, write_target
from tkd_agent.engines.shared import probes, proposing
from tkd_agent.engines.shared.devices import choose_device
from tkd_agent.engines.shared.plan import Kept
from tkd_agent.engines.shared.runner import Runner
from tkd_agent.network import Network
from tkd_core.device import Device


class MetaScheduleEngine:
    def __init__(self) -> None:
        converters.register()
        kernels.set_up()
        self._runner = Runner()

    def name(self) -> str:
        return METASCHEDULE

    def is_sound(self) -> bool:
        return self._runner.is_sound()

    def describe_device(self, target: str, threads: int) -> Device:
        return choose_device(target, threads, parse_target, write_target)

    def extract(self, network: Network, device: Device) -> Extraction:
        return make_plan(importing.fused_graph(network, device), device, Kept.beside(network, device))

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[str]:
        return proposing.sample(evolution_of(task, device), count, seed)

    def search(self, task: Task, device: Device, student: Optional[str], leads: Leads) -> Proposal:
        judge = proposing.student_judge(task, device, student)
        return proposing.propose(evolution_of(task, device), judge, leads)

    def build(self, task: Task, device: Device, program: str, path: str) -> Kernel:
        function, _ = split_packing(evolution_of(task, device).schedule(program).mod)
        arguments = [as_argument(each, argument.constant) for each, argument in zip(function.params, task.arguments)]
        return kernels.build_kernel(function, arguments, device, path)

    def build_fixture(self, fixture: Fixture, device: Device, path: str) -> Kernel:
        function = schedule_fixed(tvm.ir.load_json(fixture.definition), device)
        return kernels.build_kernel(function, fixture.arguments, device, path)

    def build_probes(self, device: Device, path: str) -> Probes:
        def build(tensors: List[Any], arguments: Sequence[Argument], path: str) -> Kernel:
            return kernels.build_kernel(schedule_probe(te.create_prim_func(tensors), device), arguments, device, path)

        return probes.build_probes(device, path, build)

    def time_kernels(self, kernels: List[Kernel], footprint: int, race: bool) -> List[List[float]]:
        return self._runner.time(kernels, footprint, race)

    def compile(self, network: Network, device: Device, decision: Optional[Decision], path: str) -> int:
        if decision is None:
            importing.compile_untuned(network, device).export_library(path)
            return 0
        library, applied = assemble(Kept.beside(network, device), decision, device)
        library.export_library(path)
        append_database(path, applied, device)
        return len(applied)

    def load(self, path: str) -> LoadedNetwork:
        library = tvm.runtime.load_module(path)
        on_gpu = library._collect_from_import_tree(lambda module: module.kind == "cuda")
        device = self._runner.use_gpu() if on_gpu else tvm.cpu()
        machine = relax.VirtualMachine(library, device)
        count = machine.module["get_function_arity"]("main")
        names, main = [str(machine.module["get_function_param_name"]("main", n)) for n in range(count)], machine["main"]

        def run(inputs: Dict[str, np.ndarray]) -> List[np.ndarray]:
            result = main(*(tvm.runtime.tensor(inputs[name], device) for name in names))
            return [each.numpy() for each in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]

        return run
