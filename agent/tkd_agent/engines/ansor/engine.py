"""The Engine protocol on TVM 0.19's Ansor and Relay."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Dict, List, Optional

import numpy as np
import tvm
from tvm.contrib import cc, graph_executor

from tkd_agent import timing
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
from tkd_agent.engines.ansor import describe, kernels, proposing
from tkd_agent.engines.ansor.cost_model import read_state
from tkd_agent.engines.ansor.gpu import probes as gpu_probes
from tkd_agent.engines.ansor.gpu.stopwatch import DeviceStopwatch, context_is_alive
from tkd_agent.engines.ansor.graph import importing
from tkd_agent.engines.ansor.graph.assembly import assemble
from tkd_agent.engines.ansor.graph.plan import Kept, make_plan
from tkd_agent.engines.ansor.graph.tasks import packs
from tkd_agent.engines.ansor.stopwatch import Stopwatch
from tkd_agent.network import Network
from tkd_core.device import Device, is_cuda
from tkd_core.errors import InputError


class AnsorEngine:
    def __init__(self) -> None:
        importing.set_up()
        self._gpu: Any = None  # once this process has used it

    def name(self) -> str:
        return "ansor"

    def is_sound(self) -> bool:
        return self._gpu is None or context_is_alive(self._gpu)

    def _use_gpu(self) -> Any:
        self._gpu = tvm.cuda()
        return self._gpu

    def describe_device(self, target: str, threads: int) -> Device:
        chosen = describe.choose_target(target, threads)
        if is_cuda(target):
            return describe.describe_gpu(chosen, threads)
        return describe.describe_device(chosen, [threads, *[0] * 7])

    def extract(self, network: Network, device: Device) -> Extraction:
        graph = importing.fused_graph(network, device.target)
        return make_plan(graph, device, network.dtype, Kept.beside(network, device))

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[str]:
        return proposing.sample(task, device, count, seed)

    def search(self, task: Task, device: Device, student: Optional[str], leads: Leads) -> Proposal:
        return proposing.propose(task, device, proposing.student_judge(task, device, student), leads)

    def build(self, task: Task, device: Device, program: str, path: str) -> Kernel:
        dag, state = proposing.search_task(task, device).compute_dag, read_state(program)
        module, tensors = kernels.lower_program(dag, state, packs(task.computation), device.target, kernels.ENTRY)
        arguments = [Argument(a.dtype, tuple(map(int, t.shape)), a.constant) for a, t in zip(task.arguments, tensors)]
        return kernels.build_kernel(module, arguments, device, path)

    def build_fixture(self, fixture: Fixture, device: Device, path: str) -> Kernel:
        module = kernels.lower_fixed(tvm.ir.load_json(fixture.definition), device.target, kernels.ENTRY)
        return kernels.build_kernel(module, fixture.arguments, device, path)

    def build_probes(self, device: Device, path: str) -> Probes:
        if cc.get_cc() is None:
            raise InputError("the agent's machine has no C compiler to link with; install gcc, or set CC")
        return (gpu_probes if device.kind == "gpu" else kernels).build_probes(device, path)

    def time_kernels(self, kernels: List[Kernel], footprint: int, race: bool) -> List[List[float]]:
        with ExitStack() as opened:
            samplers = []
            for kernel in kernels:
                watch = DeviceStopwatch(kernel, self._use_gpu()) if kernel.gpu else Stopwatch(kernel, footprint)
                opened.callback(watch.close)
                samplers.append(watch.sample)
            return timing.race(samplers) if race else timing.take_turns(samplers)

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
        executor = graph_executor.GraphModule(library["default"](self._use_gpu() if on_gpu else tvm.cpu()))

        def run(inputs: Dict[str, np.ndarray]) -> List[np.ndarray]:
            for name, value in inputs.items():
                if executor.get_input_index(name) >= 0:  # Relay drops an input that nothing reads
                    executor.set_input(name, value)
            executor.run()
            return [executor.get_output(n).numpy() for n in range(executor.get_num_outputs())]

        return run
