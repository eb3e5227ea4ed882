"""The steps from a network to its library that run in a builder. They are the same for both engines.

A tuned network's kernels are built one by one, so that builders share the work and a failure costs only its own task.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Dict, List, Optional, Tuple

import numpy as np
from msgspec import Struct

from tkd_agent.engines.protocol import ENTRY, Decision, NeedsTvm, TrialLibrary, load_compiler
from tkd_agent.frontend.network import Network
from tkd_agent.graph.emit import write_library, write_trial
from tkd_agent.graph.executable import Argument, Code, Executable, Step
from tkd_agent.graph.plan import Artifacts, Call
from tkd_core.hardware.device import Device


class Order(Struct, frozen=True):
    """One kernel that a decision needs, and all the calls of it."""

    number: int
    calls: List[Call]
    program: Optional[str]  # None for the fixed schedule

    @property
    def task(self) -> Optional[str]:
        return self.calls[0].task


class Built(Struct, frozen=True):
    order: Order
    code: Code
    positions: List[int]  # of its inputs among a call's
    packed: Dict[int, Dict[int, str]]  # .npy files of weights in its own layout, by its input and then by tensor
    alone: Optional[TrialLibrary]  # on a GPU, a library in which a program's launch can be tried


def list_orders(network: Network, device: Device, decision: Decision) -> List[Order]:
    plan = Artifacts.beside(network, device).read_plan()
    calls: Dict[Tuple[str, Optional[str]], List[Call]] = {}
    for call in plan.calls(decision):
        if call.function not in plan.reshapes:
            calls.setdefault((call.function, call.task), []).append(call)
    return [Order(n, some, decision.programs.get(some[0].task or "")) for n, some in enumerate(calls.values())]


def build_order(network: Network, device: Device, order: Order, folder: str) -> Built:
    artifacts, compiler, first = Artifacts.beside(network, device), load_compiler(), order.calls[0]
    plan, stem = artifacts.read_plan(), str(Path(folder, f"{ENTRY}_{order.number}"))
    # A GPU's kernel has a module of its own. With its trial's name it has the same text, which a driver remembers.
    name = ENTRY if device.kind == "gpu" else Path(stem).name
    tuned = (plan.tasks[str(order.task)], order.program) if order.program else None
    lowered = compiler.lower(plan.functions[first.function], tuned, device, name, stem)
    positions = list(range(len(first.inputs))) if lowered.positions is None else lowered.positions
    packed: Dict[int, Dict[int, str]] = {position: {} for position in lowered.packers}
    with np.load(artifacts.weights) as stored:
        for position, pack in lowered.packers.items():
            for tensor in {call.inputs[positions[position]] for call in order.calls}:
                packed[position][tensor] = f"{stem}.{position}.{tensor}.npy"
                np.save(packed[position][tensor], pack(plan.weight(tensor, stored)))
    alone = None
    if tuned and device.kind == "gpu":
        arguments = [plan.tensors[tensor] for tensor in [first.inputs[n] for n in positions] + first.outputs]
        alone = TrialLibrary(f"{folder}.{order.number}.so", tuple(arguments), gpu=True)
        write_trial(lowered.code, arguments, compiler.platform(device), Path(alone.path))
    return Built(order, lowered.code, positions, packed, alone)


def tuned_executable(network: Network, device: Device, decision: Decision, kernels: List[Built]) -> Executable:
    artifacts = Artifacts.beside(network, device)
    plan, built = artifacts.read_plan(), {(each.order.calls[0].function, each.order.task): each for each in kernels}
    tensors, steps = list(plan.tensors), []
    files: Dict[int, str] = {}
    numbers: Dict[str, int] = {}

    def packed(path: str) -> int:
        if path not in numbers:
            values = np.load(path, mmap_mode="r")
            numbers[path], files[len(tensors)] = len(tensors), path
            tensors.append(Argument(values.dtype.name, values.shape, constant=True))
        return numbers[path]

    def weight(tensor: int) -> np.ndarray:
        return np.asarray(np.load(files[tensor])) if tensor in files else plan.weight(tensor, stored)

    for call in plan.calls(decision):
        if call.function in plan.reshapes:
            steps.append(Step(None, call.inputs[:1], call.outputs))
            continue
        kernel = built[call.function, call.task]
        inputs = [call.inputs[position] for position in kernel.positions]
        for position, paths in kernel.packed.items():
            inputs[position] = packed(paths[inputs[position]])
        steps.append(Step(kernel.code, inputs, call.outputs))
    stored = np.load(artifacts.weights)
    return network.executable(tensors, plan.inputs, plan.outputs, steps, weight)


def link_tuned(network: Network, device: Device, decision: Decision, kernels: List[Built], path: str) -> None:
    _link(network, device, tuned_executable(network, device, decision, kernels), path)
    tasks = Artifacts.beside(network, device).read_plan().tasks
    programs = {str(each.order.task): each.order.program for each in kernels if each.order.program}
    measured = [
        (tasks[key], program, decision.seconds[key]) for key, program in programs.items() if key in decision.seconds
    ]
    load_compiler().attach_schedules(path, measured, device)


def build_untuned(network: Network, device: Device, path: str) -> None:
    """With TVM's own passes and schedules. If that needs TVM's runtime, the library is TVM's own too."""
    compiler = load_compiler()
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        try:
            executable = compiler.lower_untuned(network, device, str(Path(folder, "untuned")))
        except NeedsTvm as need:
            if not compiler.runs_by_itself(device):
                raise NeedsTvm(f"{need}, which neither TKD's runtime nor this TVM's can do on the GPU") from None
            compiler.export_for_tvm(network, device, path)
        else:
            _link(network, device, executable, path)


def _link(network: Network, device: Device, executable: Executable, path: str) -> None:
    compiler = load_compiler()
    inputs = {name: executable.tensors[tensor] for name, tensor in executable.inputs.items()}
    outputs = [executable.tensors[tensor] for _, tensor in executable.outputs]
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        for_tvm = compiler.describe_for_tvm(inputs, outputs, folder)
        write_library(executable, compiler.platform(device), Path(path), network.library, for_tvm)
