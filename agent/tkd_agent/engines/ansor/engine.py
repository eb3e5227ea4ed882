"""The Engine protocol on TVM 0.19's Ansor and Relay."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Sequence

import numpy as np
import tvm
from tvm.contrib import graph_executor

from tkd_agent.engines import (
    ENTRY,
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
from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.cost_model import read_state
from tkd_agent.engines.ansor.evolution import AnsorEvolution, search_task
from tkd_agent.engines.ansor.graph import importing
from tkd_agent.engines.ansor.graph.assembly import assemble
from tkd_agent.engines.ansor.graph.plan import make_plan
from tkd_agent.engines.ansor.graph.tasks import packs
from tkd_agent.engines.shared import probes, proposing
from tkd_agent.engines.shared.devices import choose_device
from tkd_agent.engines.shared.plan import Kept
from tkd_agent.engines.shared.runner import Runner
from tkd_agent.network import Network
from tkd_core.device import Device


class AnsorEngine:
    def __init__(self) -> None:
        importing.set_up()
        self._runner = Runner()

    def name(self) -> str:
        return "ansor"

    def is_sound(self) -> bool:
        return self._runner.is_sound()

    def describe_device(self, target: str, threads: int) -> Device:
        return choose_device(target, threads, tvm.target.Target, str)

    def extract(self, network: Network, device: Device) -> Extraction:
        graph = importing.fused_graph(network, device.target)
        return make_plan(graph, device, network.dtype, Kept.beside(network, device))

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[str]:
        return proposing.sample(AnsorEvolution(task, device), count, seed)

    def search(self, task: Task, device: Device, student: Optional[str], leads: Leads) -> Proposal:
        return proposing.propose(AnsorEvolution(task, device), proposing.student_judge(task, device, student), leads)

    def build(self, task: Task, device: Device, program: str, path: str) -> Kernel:
        dag, state = search_task(task, device).compute_dag, read_state(program)
        module, tensors = kernels.lower_program(dag, state, packs(task.computation), device.target, ENTRY)
        arguments = [Argument(a.dtype, tuple(map(int, t.shape)), a.constant) for a, t in zip(task.arguments, tensors)]
        return kernels.build_kernel(module, arguments, device, path)

    def build_fixture(self, fixture: Fixture, device: Device, path: str) -> Kernel:
        module = kernels.lower_fixed(tvm.ir.load_json(fixture.definition), device.target, ENTRY)
        return kernels.build_kernel(module, fixture.arguments, device, path)

    def build_probes(self, device: Device, path: str) -> Probes:
        def build(tensors: List[Any], arguments: Sequence[Argument], path: str) -> Kernel:
            return kernels.build_kernel(kernels.lower_probe(tensors, device), arguments, device, path)

        return probes.build_probes(device, path, build)

    def time_kernels(self, kernels: List[Kernel], footprint: int, race: bool) -> List[List[float]]:
        return self._runner.time(kernels, footprint, race)

    def compile(self, network: Network, device: Device, decision: Optional[Decision], path: str) -> int:
        if decision is None:
            importing.compile_untuned(network, device.target).export_library(path)
            return 0
        library, applied = assemble(Kept.beside(network, device), decision, device)
        library.export_library(path)
        return applied

    def load(self, path: str) -> LoadedNetwork:
        library = tvm.runtime.load_module(path)
        on_gpu = library._collect_from_import_tree(lambda module: module.type_key == "cuda")
        executor = graph_executor.GraphModule(library["default"](self._runner.use_gpu() if on_gpu else tvm.cpu()))

        def run(inputs: Dict[str, np.ndarray]) -> List[np.ndarray]:
            for name, value in inputs.items():
                if executor.get_input_index(name) >= 0:  # Relay drops an input that nothing reads
                    executor.set_input(name, value)
            executor.run()
            return [executor.get_output(n).numpy() for n in range(executor.get_num_outputs())]

        return run
