"""Goes once through a model's nodes. Each is folded, taken apart by a rule or by its definition, or else kept."""

from __future__ import annotations

import itertools
from collections import ChainMap
from contextlib import suppress
from pathlib import Path
from typing import Any, List, MutableMapping, Optional, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tkd_agent.frontend import refusals
from tkd_agent.frontend.folding import sized
from tkd_agent.frontend.network import ADDED, Network
from tkd_agent.frontend.simplify import standard
from tkd_agent.frontend.simplify.marking import Marker
from tkd_agent.frontend.simplify.opsets import respelled
from tkd_agent.frontend.simplify.rules import RULES
from tkd_agent.frontend.simplify.values import OPSET, Call, Unsettled, Unsupported, Value
from tkd_core.errors import gist
from tkd_core.jobs.graphs import needed_nodes, reads

_MOST_NODES = 10_000  # that one node may become
_IR_VERSION = 8


def simplify(network: Network, loops: bool, marks: bool = False) -> Any:
    """Returns the simplified model. Its large weights still lie in the network's own file.

    With `marks`, a quantised model becomes what `marking.py` describes, which is no longer standard ONNX.
    """
    model = sized(network)
    graph, simplifier = model.graph, _Simplifier(model, loops)
    if marks:
        simplifier.marker = Marker(simplifier, Path(network.path).parent)
    for node in needed_nodes(graph.node, network.outputs):
        try:
            simplifier.add_node(node)
        except Unsupported as reason:
            raise refusals.refusal(network, [node], str(reason)) from None
        except Exception as error:  # ONNX's errors share no base class, and a rule may meet a malformed node
            raise refusals.refusal(network, [node], f"cannot be read ({gist(error)})") from None
    outputs = list(map(simplifier.output, network.outputs))
    nodes = needed_nodes(simplifier.nodes, network.outputs)
    read = {name for node in nodes for name in reads(node)}
    weights = [weight for weight in simplifier.weights if weight.name in read]
    domains = [each for each in model.opset_import if each.domain in {node.domain for node in nodes} - {""}]
    return helper.make_model(
        helper.make_graph(nodes, "simplified", graph.input, outputs, weights),
        opset_imports=[helper.make_opsetid("", OPSET), *domains],
        ir_version=_IR_VERSION,
    )


class _Simplifier:
    """The Graph protocol. A new tensor is named after the model's node that it is made for."""

    def __init__(self, model: Any, loops: bool) -> None:
        self.loops = loops
        self.marker: Optional[Marker] = None
        self.nodes: List[Any] = []
        self.weights: List[Any] = []
        self._opsets = {standard.domain_of(each): each.version for each in model.opset_import}
        self._scope: MutableMapping[str, Value] = {v.name: Value(self, v.name, v.type) for v in model.graph.input}
        self._scope.update((weight.name, self._weight(weight)) for weight in model.graph.initializer)
        self._node, self._limit, self._numbers = onnx.NodeProto(), 0, itertools.count()
        self._folder = standard.Folder()
        for given in (self._scope[declared.name] for declared in model.graph.input):
            if not given.size:  # such as an attention's cache at the first token
                empty = numpy_helper.from_array(np.empty(given.shape, given.dtype), f"{given.name}{ADDED} empty")
                self._scope[given.name] = self._weight(empty)

    def add_node(self, node: Any) -> None:
        """Simplifies one of the model's own nodes."""
        self._node, self._limit = node, next(self._numbers) + _MOST_NODES
        self._read(node, self._opsets)

    def output(self, name: str) -> Any:
        """Gives one of the model's outputs its own name, and declares it."""
        value = self._scope[name]
        if value.name != name or value.weight is not None:
            if value.name == name:  # a weight, which gives way
                value.weight.name = value.name = f"{name}{ADDED} weight"
            self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        return helper.make_value_info(name, value.kind)

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        def as_value(given: Any) -> Optional[Value]:
            if given is None or isinstance(given, Value):
                return given
            if isinstance(given, (int, float)):
                return self.constant(given, [each for each in inputs if isinstance(each, Value)][-1].dtype)
            return self.constant(given)

        return self.apply(Call(self, operator, tuple(map(as_value, inputs)), attributes))[0]

    def constant(self, values: Any, dtype: Any = None) -> Value:
        array = np.asarray(values, np.int64 if dtype is None and isinstance(values, list) else dtype)
        return self._weight(numpy_helper.from_array(array, self._new_name()))

    def sequence(self, items: Sequence[Value]) -> Value:
        value = Value(self, "", onnx.TypeProto())
        value.items = list(items)
        return value

    def inline(self, body: Any, inputs: Sequence[Value]) -> List[Value]:
        given = {declared.name: value for declared, value in zip(body.input, inputs)}
        given.update((weight.name, self._renamed(weight)) for weight in body.initializer)
        return self._run(body.node, ChainMap(given, self._scope), self._opsets, [each.name for each in body.output])

    def _run(self, nodes: Any, scope: MutableMapping[str, Value], opsets: Any, outputs: List[str]) -> List[Value]:
        outer, self._scope = self._scope, scope
        try:
            for node in needed_nodes(nodes, outputs):
                self._read(node, opsets)
            return [scope[name] for name in outputs]
        finally:
            self._scope = outer

    def _read(self, node: Any, opsets: Any) -> None:
        if node.op_type == "Constant":
            (attribute,) = node.attribute
            self._scope[node.output[0]] = self._renamed(standard.constant_of(attribute))
            return
        domain, wanted = standard.domain_of(node), max(n for n, name in enumerate(node.output, 1) if name)
        inputs = tuple(self._scope[name] if name else None for name in node.input)
        operator = f"{domain}.{node.op_type}" if domain else node.op_type
        call = Call(self, operator, inputs, standard.attributes_of(node), wanted, opsets.get(domain, 1))
        self._scope.update(zip(node.output, self.apply(call, node.output if node is self._node else ())))

    def apply(self, call: Call, names: Sequence[str] = ()) -> List[Value]:
        """`names` are those that its outputs have if it is kept."""
        if marked := self.marker and self.marker.replace(call):
            return marked
        if folded := self._folder.evaluate(call):
            return list(map(self.constant, folded))
        call = respelled(call)
        with suppress(Unsettled):
            found = RULES[call.operator](call) if call.operator in RULES else None
            if isinstance(found, Call):
                return self.keep(found, names)
            if found is not None:
                return [found] if isinstance(found, Value) else list(found)
        if definition := standard.definition_of(call):
            given = {name: value for name, value in zip(definition.inputs, call.inputs) if value is not None}
            return self._run(definition.nodes, given, {"": definition.opset}, definition.outputs)
        return self.keep(call, names)

    def keep(self, call: Call, names: Sequence[str] = ()) -> List[Value]:
        if any(value.items is not None for value in call.given):
            raise Unsupported("reads a sequence in a way that depends on the data")
        outputs = [name or self._new_name() for name in (*names, *[""] * call.outputs)[: call.outputs]]
        node, kinds = standard.node_for(call, outputs)
        node.name = self._node.name if names else ""  # no two may share one
        values = [Value(self, name, kind) for name, kind in zip(outputs, kinds)]
        self.nodes.append(node)
        return [self.constant(np.empty(v.shape, v.dtype)) if v.is_settled and not v.size else v for v in values]

    def mark(self, call: Call, *inputs: Value) -> Value:
        (result,) = self.keep(call)
        self.nodes[-1].input[:] = [value.name for value in inputs]
        return result

    def _weight(self, weight: Any) -> Value:
        self.weights.append(weight)
        return Value(self, weight.name, helper.make_tensor_type_proto(weight.data_type, weight.dims), weight)

    def _renamed(self, weight: Any) -> Value:
        """Two branches, or two turns of a loop, may use one name."""
        copy = onnx.TensorProto()
        copy.CopyFrom(weight)
        copy.name = self._new_name()
        return self._weight(copy)

    def _new_name(self) -> str:
        number = next(self._numbers)
        if number > self._limit:
            raise Unsupported(f"would unroll to over {_MOST_NODES:,} tensors")
        return f"{next(filter(None, self._node.output))}{ADDED}-{number}"
