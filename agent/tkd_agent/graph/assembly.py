"""The steps from a network's plan to its library. They run in a builder, and are the same for both engines.

A tuned network's kernels are built one by one, so that builders share the work and a failure costs only its own task.
"""

from __future__ import annotations

import math
import tempfile
import zipfile
from pathlib import Path
from typing import Dict, List, Optional, Tuple

import msgspec
import numpy as np
from msgspec import Struct

from tkd_agent.engines.protocol import ENTRY, Decision, NeedsTvm, TrialLibrary, load_compiler
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.simplify import simplified
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.attribution import describe_kernels
from tkd_agent.graph.emit import write_library, write_trial
from tkd_agent.graph.executable import Code, Executable, Step
from tkd_agent.graph.packing import Layout
from tkd_agent.graph.plan import Call
from tkd_agent.runtime.foreign import foreign_system
from tkd_core.hardware.device import Device
from tkd_core.jobs.decisions import DECISION_VERSION, SavedDecision
from tkd_core.jobs.native import DECISION, KERNELS
from tkd_core.records.program import Program


class Order(Struct, frozen=True):
    """One kernel that a decision needs, with the first call of it."""

    number: int
    call: Call
    program: Optional[Program]  # None for the fixed schedule

    @property
    def task(self) -> Optional[str]:
        return self.call.task


class Built(Struct, frozen=True):
    """The compiled kernel of an order, and how it wants its inputs."""

    order: Order
    code: Code
    positions: List[int]  # of its inputs among a call's
    layouts: Dict[int, Layout]  # of the weights that it takes packed, by their positions among its inputs
    alone: Optional[TrialLibrary]  # on a GPU, a library in which a program's launch can be tried


def list_orders(artifacts: Artifacts, decision: Decision) -> List[Order]:
    """Returns one order for each distinct kernel of the decided network."""
    plan = artifacts.read_plan()
    firsts: Dict[Tuple[str, Optional[str]], Call] = {}
    for call in plan.calls(decision):
        if call.function not in plan.reshapes:
            firsts.setdefault((call.function, call.task), call)
    return [Order(n, call, decision.programs.get(call.task or "")) for n, call in enumerate(firsts.values())]


def build_order(artifacts: Artifacts, device: Device, order: Order, folder: str) -> Built:
    """Compiles one kernel into `folder`."""
    compiler, plan, call = load_compiler(), artifacts.read_plan(), order.call
    Path(folder).mkdir(exist_ok=True)
    stem = Path(folder, f"{ENTRY}_{order.number}")
    # A GPU's kernel has a module of its own. With its trial's name it has the same text, which a driver remembers.
    name = ENTRY if device.kind == "gpu" else stem.name
    tuned = (plan.tasks[str(order.task)], order.program) if order.program else None
    lowered = compiler.lower(plan.functions[call.function], tuned, device, name, str(stem))
    positions = list(range(len(call.inputs))) if lowered.positions is None else lowered.positions
    for position, layout in lowered.layouts.items():  # now, while a failure costs only this task
        layout.validate(math.prod(plan.tensors[call.inputs[positions[position]]].shape))
    alone = None
    if tuned and device.kind == "gpu":
        arguments = [plan.tensors[tensor] for tensor in [call.inputs[n] for n in positions] + call.outputs]
        alone = TrialLibrary(f"{folder}.{order.number}.so", tuple(arguments), gpu=True)
        write_trial(lowered.code, arguments, compiler.platform(device), Path(alone.path))
    return Built(order, lowered.code, positions, lowered.layouts, alone)


def tuned_executable(network: Network, artifacts: Artifacts, decision: Decision, kernels: List[Built]) -> Executable:
    """Puts the built kernels in the plan's order. A weight is read and packed only when the linker asks for it."""
    plan, built = artifacts.read_plan(), {(each.order.call.function, each.order.task): each for each in kernels}
    tensors, steps = list(plan.tensors), []
    numbers: Dict[Tuple[int, Layout], int] = {}

    def packed(tensor: int, layout: Layout) -> int:
        if (tensor, layout) not in numbers:
            numbers[tensor, layout] = len(tensors)
            tensors.append(tensors[tensor]._replace(shape=layout.shape))
        return numbers[tensor, layout]

    for call, label in plan.labelled_calls(decision):
        if call.function in plan.reshapes:
            steps.append(Step(None, call.inputs[:1], call.outputs))
            continue
        kernel = built[call.function, call.task]
        inputs = [call.inputs[position] for position in kernel.positions]
        for position, layout in kernel.layouts.items():
            inputs[position] = packed(inputs[position], layout)
        steps.append(Step(kernel.code, inputs, call.outputs, label))
    sources = {number: source for source, number in numbers.items()}

    def weight(tensor: int) -> np.ndarray:
        if tensor not in sources:
            return artifacts.read_weight(tensor)
        source, layout = sources[tensor]
        return layout.packed(artifacts.read_weight(source))

    return network.executable(tensors, plan.inputs, plan.outputs, steps, weight)


def link_tuned(
    network: Network, artifacts: Artifacts, device: Device, decision: Decision, kernels: List[Built], path: str
) -> None:
    """Writes the tuned library to `path`, with the decision that it was built from."""
    _link(network, device, tuned_executable(network, artifacts, decision, kernels), path, decision.chains)
    programs = {each.order.task: each.order.program for each in kernels if each.order.task}
    saved = SavedDecision(DECISION_VERSION, device, decision.algorithms, programs, decision.chains)
    _attach(path, DECISION, msgspec.json.format(msgspec.json.encode(saved, order="deterministic"), indent=1) + b"\n")


def attach_measured(artifacts: Artifacts, device: Device, decision: Decision, path: str) -> None:
    """Adds a decision's measured programs to a library, in the form in which stock TVM applies them."""
    tasks, seconds = artifacts.read_plan().tasks, decision.seconds
    measured = [(tasks[key], program, seconds[key]) for key, program in decision.programs.items() if key in seconds]
    load_compiler().attach_schedules(path, measured, device)


def build_untuned(network: Network, device: Device, path: str) -> None:
    """Compiles with TVM's own passes and schedules. If that needs TVM's runtime, the library is TVM's own too."""
    compiler = load_compiler()
    with simplified(network, device) as plain, tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        try:
            executable = compiler.lower_untuned(plain, device, str(Path(folder, "untuned")))
        except NeedsTvm as need:
            if foreign_system():
                raise NeedsTvm(f"{need}, so only an agent with a TVM of its own can build it, for itself") from None
            if not compiler.runs_by_itself(device):
                raise NeedsTvm(f"{need}, which neither TKD's runtime nor this TVM's can do on the GPU") from None
            compiler.export_for_tvm(plain, device, path)
        else:
            _link(network, device, executable, path)


def _link(network: Network, device: Device, executable: Executable, path: str, chains: bool = False) -> None:
    compiler = load_compiler()
    platform = compiler.platform(device) if chains else compiler.platform(device)._replace(cache_bytes=0)
    inputs = {name: executable.tensors[tensor] for name, tensor in executable.inputs.items()}
    outputs = [executable.tensors[tensor] for _, tensor in executable.outputs]
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        for_tvm = compiler.describe_for_tvm(inputs, outputs, folder)
        linked = write_library(executable, platform, Path(path), network.library, for_tvm)
    _attach(path, KERNELS, msgspec.json.encode(describe_kernels(executable, network.graph().graph, linked)))


def _attach(library: str, name: str, content: bytes) -> None:
    with zipfile.ZipFile(library, "a") as archive:
        archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
