"""A library from a plan and a decision: the chosen kernels, their packed weights, and the executor's graph."""

from __future__ import annotations

import re
import traceback
from typing import Any, Dict, List, NamedTuple, Optional, Set, Tuple

import msgspec
import numpy as np
import tvm

from tkd_agent.engines import Argument, Decision
from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.cost_model import read_state
from tkd_agent.engines.ansor.gpu_limits import require_valid
from tkd_agent.engines.ansor.graph.executor import RESHAPE, Node, executor_graph
from tkd_agent.engines.ansor.graph.tasks import as_tunable, packed_argument
from tkd_agent.engines.shared.plan import Call, Kept, Plan
from tkd_core.device import Device


class _Packing(NamedTuple):
    argument: int
    old: str  # a layout as Ansor writes it, such as 3ry3rx64rc64ff
    new: str


class _Lowered(NamedTuple):
    name: str
    order: Optional[List[int]] = None  # of its inputs among the function's, if it is not theirs
    packing: Optional[_Packing] = None


def pack(weights: np.ndarray, old: str, new: str) -> np.ndarray:
    names = [name for _, name in re.findall(r"(\d+)(\D+)", old)]
    parts = [(int(extent), name) for extent, name in re.findall(r"(\d+)(\D+)", new)]
    split = [(extent, name) for extent, name in parts if extent > 1]
    stored = sorted(range(len(split)), key=lambda n: names.index(split[n][1]))
    moved = weights.reshape([split[n][0] for n in stored]).transpose(np.argsort(stored).tolist())
    return np.ascontiguousarray(moved).reshape([extent for extent, _ in parts])


class _Assembler:
    def __init__(self, plan: Plan, stored: Any, decision: Decision, device: Device) -> None:
        self._plan, self._stored, self._programs, self._device = plan, stored, decision.programs, device
        self._lowered: Dict[Tuple[str, Optional[str]], _Lowered] = {}
        self.module = tvm.IRModule()
        self.weights: Dict[int, np.ndarray] = {}
        self.unapplied: Set[str] = set()

    def node(self, call: Call) -> Node:
        function, plan = tvm.ir.load_json(self._plan.functions[call.function]), self._plan
        # A caller may put its own memory in the place of an input's or an output's.
        outer = {*plan.inputs.values(), *plan.outputs} & {*call.inputs, *call.outputs}
        if (
            "relay.reshape_only" in function.attrs
            and not outer
            and call.inputs
            and not plan.tensors[call.inputs[0]].constant
        ):
            return Node(RESHAPE, call.inputs[:1], call.outputs)
        key = call.function, call.task
        if key not in self._lowered:
            self._lowered[key] = self._lower(function, call)
        name, order, packing = self._lowered[key]
        inputs = call.inputs.copy() if order is None else [call.inputs[position] for position in order]
        if packing:
            packed = pack(plan.weight(inputs[packing.argument], self._stored), packing.old, packing.new)
            inputs[packing.argument] = len(plan.tensors)
            self.weights[len(plan.tensors)] = packed
            plan.tensors.append(Argument(packed.dtype.name, packed.shape, constant=True))
        new = (tensor for tensor in inputs if plan.tensors[tensor].constant and tensor not in self.weights)
        self.weights.update((tensor, plan.weight(tensor, self._stored)) for tensor in new)
        return Node(name, inputs, call.outputs)

    def _add(self, lowered: Any) -> None:
        require_valid(lowered, self._device)
        self.module.update(lowered)

    def _lower(self, function: Any, call: Call) -> _Lowered:
        name = f"tkd_kernel_{len(self._lowered)}"
        if call.task in self._programs:
            try:
                return self._lower_program(function, self._programs[str(call.task)], name)
            except tvm.TVMError:  # a program that was never tried must not cost the other layers theirs
                traceback.print_exc()
                self.unapplied.add(str(call.task))
        self._add(kernels.lower_fixed(function, self._device.target, name))
        return _Lowered(name)

    def _lower_program(self, function: Any, program: str, name: str) -> _Lowered:
        # From this function's own graph: tasks of one key may differ in where they pad.
        tunable = as_tunable(function)
        assert tunable
        packs, state = msgspec.json.decode(program)[0][4] != kernels.layout_option(False), read_state(program)
        self._add(kernels.lower_program(tunable.dag, state, packs, self._device.target, name)[0])
        argument = packed_argument(tunable.dag)
        for operation in tunable.dag.rewrite_layout_from_state(state).get_init_state().stage_ops if packs else ():
            if argument is not None and "new_placeholder_layout" in (operation.attrs or {}):
                old, new = (str(operation.attrs[f"{age}_placeholder_layout"]) for age in ("ori", "new"))
                return _Lowered(name, tunable.order, _Packing(argument, old, new))
        return _Lowered(name, tunable.order)


def assemble(kept: Kept, decision: Decision, device: Device) -> Tuple[Any, int]:
    """The library, and how many of the decision's programs are in it."""
    plan = msgspec.json.decode(kept.plan.read_bytes(), type=Plan)
    with np.load(kept.weights) as stored:
        assembler = _Assembler(plan, stored, decision, device)
        calls = plan.calls(decision)
        nodes = list(map(assembler.node, calls))
        weights = {**{t: stored[str(t)] for t in plan.outputs if plan.tensors[t].constant}, **assembler.weights}
    names = {f"tkd.weight.{tensor}": tensor for tensor in weights}
    graph = executor_graph(plan.tensors, {**plan.inputs, **names}, nodes, plan.outputs)
    parameters = [part for name, tensor in names.items() for part in (name, tvm.nd.array(weights.pop(tensor)))]
    create = tvm.get_global_func("tvm.graph_executor_factory.create")
    applied = ({call.task for call in calls} & decision.programs.keys()) - assembler.unapplied
    return create(graph, kernels.build(assembler.module, device.target), "default", *parameters), len(applied)
