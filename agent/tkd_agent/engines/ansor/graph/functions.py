"""A fused Relay graph, as the planner takes it."""

from __future__ import annotations

from functools import partial
from typing import Any, Dict, List, Optional, Sequence

import tvm
from tvm import relay

from tkd_agent.engines.ansor.graph import algorithms
from tkd_agent.engines.ansor.graph.lowering import stages_of
from tkd_agent.engines.ansor.graph.rewriting import anchors_of, in_order, operator_name
from tkd_agent.engines.ansor.graph.tasks import define_task
from tkd_agent.engines.ansor.operators import narrow
from tkd_agent.engines.common.constants import as_array
from tkd_agent.engines.common.formulas import formula_of
from tkd_agent.gpu.formula import Formula
from tkd_agent.graph.algorithms import Product, Recipe
from tkd_agent.graph.executable import Argument
from tkd_agent.graph.fused import Function, Graph, TaskDefinition
from tkd_core.hardware.device import Device


class RelayFunction:
    """The Function protocol on one of Relay's primitive functions."""

    def __init__(self, function: Any, device: Device, dtype: Optional[str]) -> None:
        self._function, self._device, self._dtype = function, device, dtype
        self.key = f"{tvm.ir.structural_hash(function) % (1 << 64):016x}"
        self.name = "_".join(filter(None, map(operator_name, in_order(function.body)))).replace(".", "_")
        if operator_name(function.body) == narrow.NAME:
            self.name = narrow.name_of(function.body)
        self.is_reshape = "relay.reshape_only" in function.attrs and len(function.params) > 0

    def saved(self) -> str:
        return str(tvm.ir.save_json(self._function))

    def task(self, constants: Sequence[bool]) -> Optional[TaskDefinition]:
        return define_task(self._function, constants, self._device, self._dtype)

    def formula(self) -> Optional[Formula]:
        return formula_of(stages_of(self._function))

    def product(self) -> Optional[Product]:
        return algorithms.product_of(self._function)

    def rewrite(self, recipe: Recipe) -> Graph[Function]:
        return read_graph(algorithms.rewrite(self._function, recipe), self._device, self._dtype)


def read_graph(main: Any, device: Device, dtype: Optional[str]) -> Graph[Function]:
    """`main` is a function that only calls fused ones. Tuples are taken apart into their tensors."""
    graph: Graph[Function] = Graph()
    values: Dict[Any, List[int]] = {}

    def value(node: Any) -> List[int]:
        if isinstance(node, relay.Tuple):
            return [tensor for field in node.fields for tensor in value(field)]
        if isinstance(node, relay.TupleGetItem):
            sizes = [len(_tensors(field)) for field in node.tuple_value.checked_type.fields]
            start = sum(sizes[: node.index])
            return value(node.tuple_value)[start : start + sizes[node.index]]
        if isinstance(node, relay.Constant) and node not in values:
            values[node] = [graph.add_weight(_tensors(node.checked_type)[0], partial(as_array, node.data))]
        if node not in values:
            raise NotImplementedError("the graph has branches or loops")
        return values[node]

    for parameter in main.params:
        values[parameter] = list(map(graph.add, _tensors(parameter.checked_type)))
        (graph.inputs[str(parameter.name_hint)],) = values[parameter]
    for node in in_order(main.body):
        if isinstance(node, relay.Call) and isinstance(node.op, relay.Function):
            inputs = [tensor for argument in node.args for tensor in value(argument)]
            values[node] = graph.call(RelayFunction(node.op, device, dtype), inputs, _tensors(node.checked_type))
            graph.anchors[values[node][0]] = anchors_of(node.op)
    graph.outputs = value(main.body)
    return graph


def _tensors(kind: Any) -> List[Argument]:
    if isinstance(kind, relay.TupleType):
        return [tensor for field in kind.fields for tensor in _tensors(field)]
    return [Argument(str(kind.dtype), kind.concrete_shape)]
