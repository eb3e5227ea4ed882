"""The plan of a fused Relay graph."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Sequence, Tuple

import msgspec
import tvm
from tvm import relay

from tkd_agent.engines.ansor.graph.algorithms import alternatives
from tkd_agent.engines.ansor.graph.rewriting import in_order
from tkd_agent.engines.ansor.graph.tasks import as_tunable, make_task
from tkd_agent.engines.protocol import Argument, Extraction, Task
from tkd_agent.graph.plan import DIRECT, UNTUNED, Artifacts, Call, Layer, Plan, keep
from tkd_core.hardware.device import Device


def _flat(kind: Any) -> List[Any]:
    return [leaf for field in kind.fields for leaf in _flat(field)] if isinstance(kind, relay.TupleType) else [kind]


class _Planner:
    def __init__(self, device: Device, dtype: Optional[str]) -> None:
        self.plan = Plan()
        self.weights: Dict[str, Any] = {}
        self.tasks: Dict[Tuple[str, Tuple[bool, ...]], Optional[Task]] = {}
        self._device, self._dtype = device, dtype
        self._alternatives: Dict[Tuple[str, Tuple[bool, ...]], Any] = {}

    def new_tensors(self, kind: Any, constant: bool = False) -> List[int]:
        first = len(self.plan.tensors)
        self.plan.tensors += [Argument(str(leaf.dtype), leaf.concrete_shape, constant) for leaf in _flat(kind)]
        return list(range(first, len(self.plan.tensors)))

    def trace(self, function: Any, given: Sequence[List[int]]) -> Tuple[List[Tuple[Any, Call]], List[int]]:
        """The calls of a fused graph, each with its function, and the graph's outputs."""
        values, calls = dict(zip(function.params, given)), []
        for node in in_order(function.body):
            if isinstance(node, relay.Call) and isinstance(node.op, relay.Function):
                values[node] = self.new_tensors(node.checked_type)
                inputs = [tensor for argument in node.args for tensor in self._value(argument, values)]
                calls.append((node.op, self._call(node.op, inputs, values[node])))
        return calls, self._value(function.body, values)

    def _value(self, node: Any, values: Dict[Any, List[int]]) -> List[int]:
        if isinstance(node, relay.Tuple):
            return [tensor for field in node.fields for tensor in self._value(field, values)]
        if isinstance(node, relay.TupleGetItem):
            sizes = [len(_flat(field)) for field in node.tuple_value.checked_type.fields]
            return self._value(node.tuple_value, values)[sum(sizes[: node.index]) :][: sizes[node.index]]
        if isinstance(node, relay.Constant) and node not in values:
            values[node] = self.new_tensors(node.checked_type, constant=True)
            self.weights[str(values[node][0])] = node.data.numpy()
        if node not in values:
            raise NotImplementedError("the graph has branches or loops")
        return values[node]

    def _constants(self, tensors: List[int]) -> Tuple[bool, ...]:
        return tuple(self.plan.tensors[tensor].constant for tensor in tensors)

    def _call(self, function: Any, inputs: List[int], outputs: List[int]) -> Call:
        name = f"{tvm.ir.structural_hash(function) % (1 << 64):016x}"
        if name not in self.plan.functions:
            self.plan.functions[name] = tvm.ir.save_json(function)
            if "relay.reshape_only" in function.attrs and inputs:
                self.plan.reshapes.append(name)
        key = name, self._constants(inputs)
        if key not in self.tasks:
            tunable = as_tunable(function)
            self.tasks[key] = tunable and make_task(function, tunable, key[1], self._device, self._dtype)
        task = self.tasks[key]
        return Call(name, inputs, outputs, task.key if task else None)

    def layer(self, function: Any, call: Call) -> Layer:
        key = call.function, self._constants(call.inputs)
        task, algorithms = self.tasks[key], {DIRECT: [call]}
        if task is None:
            return Layer(None, algorithms)
        if self._device.kind == "gpu":  # the other algorithms have schedules for CPUs only
            return Layer(task.key, algorithms)
        if not task.tiled:  # Ansor may well find nothing as good as TVM's own schedule
            return Layer(task.key, {**algorithms, UNTUNED: [msgspec.structs.replace(call, task=None)]})
        if key not in self._alternatives:
            self._alternatives[key] = alternatives(function, key[1], self._device.vector_bytes // 4)
        found = self._alternatives[key]
        for algorithm, other in found.functions.items() if found else ():
            given = [[tensor] for tensor in call.inputs]
            if found.weights is not None:
                given[found.weights] = self.new_tensors(other.params[found.weights].checked_type, constant=True)
                self.plan.transformed[given[found.weights][0]] = call.inputs[found.weights], algorithm
            algorithms[algorithm] = [each for _, each in self.trace(other, given)[0]]
            algorithms[algorithm][-1].outputs = call.outputs
        return Layer(found.group if found else task.key, algorithms)


def make_plan(graph: Any, device: Device, dtype: Optional[str], artifacts: Artifacts) -> Extraction:
    planner = _Planner(device, dtype)
    given = [planner.new_tensors(parameter.checked_type) for parameter in graph.params]
    plan = planner.plan
    plan.inputs = {str(parameter.name_hint): tensor for parameter, (tensor,) in zip(graph.params, given)}
    calls, plan.outputs = planner.trace(graph, given)
    plan.layers = [planner.layer(function, call) for function, call in calls]
    return keep(plan, planner.tasks.values(), planner.weights, artifacts)
