"""A fused Relax module, as the planner takes it."""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Callable, Dict, List, Optional, Sequence

import tvm
from tvm import relax

from tkd_agent.engines.common.constants import as_array
from tkd_agent.engines.common.formulas import formula_of
from tkd_agent.engines.metaschedule.functions import as_argument, saved, stages_of
from tkd_agent.engines.metaschedule.graph import algorithms
from tkd_agent.engines.metaschedule.graph.anchors import anchors_of
from tkd_agent.engines.metaschedule.graph.converters import NARROW
from tkd_agent.engines.metaschedule.graph.importing import INPUT
from tkd_agent.engines.metaschedule.graph.tasks import define_task, digest
from tkd_agent.engines.protocol import NeedsTvm
from tkd_agent.frontend.network import Network
from tkd_agent.gpu.formula import Formula
from tkd_agent.graph.algorithms import Product, Recipe
from tkd_agent.graph.executable import Argument
from tkd_agent.graph.fused import Callee, Function, Graph, TaskDefinition
from tkd_core.hardware.device import Device


class TirFunction:
    """The Function protocol on a PrimFunc that no schedule has touched."""

    def __init__(self, function: Any, name: str, device: Device) -> None:
        self._function, self.name, self._device = function, operators_in(name), device
        self.key, self.is_reshape = digest(function), is_reshape(function)

    def saved(self) -> str:
        return saved(self._function)

    def task(self, constants: Sequence[bool]) -> Optional[TaskDefinition]:
        return define_task(self._function, constants, self._device)

    def formula(self) -> Optional[Formula]:
        return formula_of(stages_of(self._function))

    def product(self) -> Optional[Product]:
        return algorithms.product_of(self._function)

    def rewrite(self, recipe: Recipe) -> Graph[Function]:
        return algorithms.rewrite(self._function, recipe, lambda stage, name: TirFunction(stage, name, self._device))


def operators_in(name: str) -> str:
    """Returns a PrimFunc's name without the numbers that make it unique."""
    return re.sub(
        rf"^fused_|^{NARROW}|(?<=int8)\d+$|(?<=float(?:16|32))\d+$|(?<=[a-z])(?<!int)(?<!float)\d+(?=_|$)", "", name
    )


def is_reshape(function: Any) -> bool:
    """Relax's own test also takes a slice from the start."""
    if len(function.params) != 2 or not relax.analysis.has_reshape_pattern(function):
        return False
    given, result = map(as_argument, function.params)
    return (given.dtype, given.size) == (result.dtype, result.size)


def read_graph(module: Any, network: Network, callee: Callable[[Any, str], Callee]) -> Graph[Callee]:
    """`callee` gets each PrimFunc that is called, with its name, and returns what stands for it in the graph."""
    graph: Graph[Callee] = Graph()
    main, names = module["main"], list(network.inputs)
    values: Dict[Any, List[int]] = {}

    def value(node: Any) -> List[int]:
        if isinstance(node, relax.Tuple):
            return [tensor for field in node.fields for tensor in value(field)]
        if isinstance(node, relax.TupleGetItem):
            return [value(node.tuple_value)[node.index]]
        if isinstance(node, tvm.ir.GenericConst) and node not in values:
            values[node] = [graph.add_weight(_tensor(node), partial(as_array, node.value))]
        if node not in values:
            name = getattr(getattr(node, "op", None), "name", type(node).__name__)
            raise NeedsTvm(f"the graph has a step that is no kernel: {name}")
        return values[node]

    for parameter in main.params:
        name = names[int(parameter.name[len(INPUT) :])]
        (graph.inputs[name],) = values[parameter] = [graph.add(_tensor(parameter))]
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        if isinstance(binding.value, tvm.ir.Call) and getattr(binding.value.op, "name", "") == "relax.call_tir":
            called, operands = binding.value.args
            function = module[called].without_attr("global_symbol").without_attr("op_pattern")
            inputs = value(operands)
            results = list(map(as_argument, function.params[len(inputs) :]))
            values[binding.var] = graph.call(callee(function, called.name_hint), inputs, results)
        else:
            values[binding.var] = value(binding.value)
    graph.outputs = value(main.body.body)
    graph.anchors = {outputs[0]: names for (_, _, outputs), names in zip(graph.calls, anchors_of(module))}
    anchored = {name for names in graph.anchors.values() for name in names}
    for name, tensor in zip(network.outputs, graph.outputs):  # Relax renames the variable of a result
        if name not in anchored:
            graph.anchors[tensor] = (*graph.anchors.get(tensor, ()), name)
    return graph


def _tensor(value: Any) -> Argument:
    return Argument(str(value.ty.dtype.dtype), tuple(map(int, value.ty.shape.values)))
