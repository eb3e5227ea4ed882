"""The plan of a fused Relax module."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Tuple

import msgspec
import tvm
from tvm import relax

from tkd_agent.engines.metaschedule.functions import as_argument, saved
from tkd_agent.engines.metaschedule.graph.algorithms import Alternatives, alternatives
from tkd_agent.engines.metaschedule.graph.importing import INPUT
from tkd_agent.engines.metaschedule.graph.tasks import digest, make_task
from tkd_agent.engines.protocol import Argument, Extraction, NeedsTvm, Task
from tkd_agent.frontend.network import Network
from tkd_agent.graph.plan import DIRECT, UNTUNED, Artifacts, Call, Layer, Plan, keep
from tkd_core.hardware.device import Device

_Key = Tuple[str, Tuple[bool, ...]]  # a function, and which of its inputs are constants


def _is_reshape(function: Any, inputs: int) -> bool:
    """Relax's own test also takes a slice from the start."""
    if inputs != 1 or len(function.params) != 2 or not relax.analysis.has_reshape_pattern(function):
        return False
    given, result = map(as_argument, function.params)
    return (given.dtype, given.size) == (result.dtype, result.size)


class _Planner:
    """With no `device`, it finds no tasks."""

    def __init__(self, device: Optional[Device]) -> None:
        self.plan = Plan()
        self.weights: Dict[str, Any] = {}
        self.functions: Dict[str, Any] = {}
        self.tasks: Dict[_Key, Optional[Task]] = {}
        self._device = device
        self._values: Dict[Any, List[int]] = {}
        self._alternatives: Dict[_Key, Optional[Alternatives]] = {}

    def trace(self, module: Any, network: Network) -> None:
        main = module["main"]
        for parameter in main.params:
            name = list(network.inputs)[int(parameter.name[len(INPUT) :])]
            (self.plan.inputs[name],) = self._values[parameter] = [self._like(parameter)]
        for binding in (binding for block in main.body.blocks for binding in block.bindings):
            value = binding.value
            if isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "") == "relax.call_tir":
                callee, operands = value.args
                function = module[callee].without_attr("global_symbol").without_attr("op_pattern")
                call = self._call(function, callee.name_hint, self._value(operands))
                self.plan.layers.append(self._layer(function, call))
                self._values[binding.var] = call.outputs
            else:
                self._values[binding.var] = self._value(value)
        self.plan.outputs = self._value(main.body.body)

    def _new(self, tensor: Argument) -> int:
        self.plan.tensors.append(tensor)
        return len(self.plan.tensors) - 1

    def _like(self, value: Any, constant: bool = False) -> int:
        return self._new(Argument(str(value.ty.dtype.dtype), tuple(map(int, value.ty.shape.values)), constant))

    def _value(self, node: Any) -> List[int]:
        if isinstance(node, relax.Tuple):
            return [tensor for field in node.fields for tensor in self._value(field)]
        if isinstance(node, relax.TupleGetItem):
            return [self._value(node.tuple_value)[node.index]]
        if isinstance(node, tvm.ir.GenericConst) and node not in self._values:
            self._values[node] = [self._like(node, constant=True)]
            self.weights[str(self._values[node][0])] = node.value.numpy()
        if node not in self._values:
            name = getattr(getattr(node, "op", None), "name", type(node).__name__)
            raise NeedsTvm(f"the graph has a step that is no kernel: {name}")
        return self._values[node]

    def _key(self, function: str, inputs: List[int]) -> _Key:
        return function, tuple(self.plan.tensors[tensor].constant for tensor in inputs)

    def _call(self, function: Any, name: str, inputs: List[int]) -> Call:
        key = self._key(digest(function), inputs)
        if key[0] not in self.functions:
            self.functions[key[0]] = function
            if _is_reshape(function, len(inputs)):
                self.plan.reshapes.append(key[0])
        if key not in self.tasks:
            self.tasks[key] = make_task(function, name, key[1], self._device) if self._device else None
        outputs, task = [self._new(as_argument(each)) for each in function.params[len(inputs) :]], self.tasks[key]
        return Call(key[0], inputs, outputs, task.key if task else None)

    def _layer(self, function: Any, call: Call) -> Layer:
        key = self._key(call.function, call.inputs)
        task, algorithms = self.tasks[key], {DIRECT: [call]}
        if task is None or self._device is None:
            return Layer(None, algorithms)
        if not task.tiled:  # the search may well find nothing as good as the fixed schedule
            return Layer(task.key, {**algorithms, UNTUNED: [msgspec.structs.replace(call, task=None)]})
        if key not in self._alternatives:
            self._alternatives[key] = alternatives(function, key[1], self._device.vector_bytes // 4)
        found = self._alternatives[key]
        if found is None:
            return Layer(task.key, algorithms)
        for algorithm, recipe in found.recipes.items():
            known, calls = call.inputs.copy(), []
            if found.weights is not None:
                known[found.weights] = self._new(Argument("float32", recipe.weights, constant=True))
                self.plan.transformed[known[found.weights]] = call.inputs[found.weights], algorithm
            for stage in recipe.stages:
                calls.append(self._call(stage.function, stage.name, [known[position] for position in stage.inputs]))
                known += calls[-1].outputs
            calls[-1].outputs, algorithms[algorithm] = call.outputs, calls
        return Layer(found.group, algorithms)


def trace_calls(module: Any, network: Network) -> Tuple[Plan, Dict[str, Any], Dict[str, Any]]:
    """A plan with nothing to decide, its weights, and its functions."""
    planner = _Planner(None)
    planner.trace(module, network)
    return planner.plan, planner.weights, planner.functions


def make_plan(module: Any, network: Network, device: Device, artifacts: Artifacts) -> Extraction:
    planner = _Planner(device)
    planner.trace(module, network)
    planner.plan.functions = {key: saved(function) for key, function in planner.functions.items()}
    return keep(planner.plan, planner.tasks.values(), planner.weights, artifacts)
