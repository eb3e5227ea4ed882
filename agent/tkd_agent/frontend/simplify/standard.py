"""What onnx and ONNX Runtime know of an operator: the types of its results, their values, and its definition."""

from __future__ import annotations

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tkd_agent.frontend.simplify.values import OPSET, Call, Unsupported
from tkd_core.system.sessions import open_session

# The standard defines these by others too, but the engines read them, and fuse them better as they are.
_READ_WELL = {"Clip", "GreaterOrEqual", "HardSigmoid", "HardSwish", "LeakyRelu", "LessOrEqual", "Range"}
_READ_WELL |= {"Relu", "Softmax"}
_NEVER_FOLDED = {"Identity", "If", "Loop", "Scan"}  # their rules do that, with no session
_LARGEST_FOLDED = 1 << 20  # elements
_PLAIN_CONSTANTS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


class Definition(NamedTuple):
    """The nodes by which the standard defines one call of an operator."""

    inputs: List[str]
    nodes: List[Any]
    outputs: List[str]
    opset: int


def domain_of(message: Any) -> str:
    """Returns the domain of a node or of an opset, which is empty for the standard's."""
    return "" if message.domain == "ai.onnx" else str(message.domain)


def attributes_of(node: Any) -> Dict[str, Any]:
    """Returns a node's attributes, with text in place of bytes."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {each.name: plain(helper.get_attribute_value(each)) for each in node.attribute}


def constant_of(attribute: Any) -> Any:
    """Returns the tensor in the one attribute of a Constant."""
    if attribute.name in _PLAIN_CONSTANTS:
        values = helper.get_attribute_value(attribute)
        return numpy_helper.from_array(np.array(values, _PLAIN_CONSTANTS[attribute.name]))
    if attribute.name != "value":
        raise Unsupported(f"holds a {attribute.name}")
    return attribute.t


def _schema(operator: str, opset: int) -> Any:
    domain, _, name = operator.rpartition(".")
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def is_in_dialect(operator: str) -> bool:
    """Says whether the simplified model's opset has an operator. The engines also read a few later ones."""
    return _schema(operator, OPSET) is not None


def _node(call: Call, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    domain, _, name = call.operator.rpartition(".")
    inputs = list(inputs)
    while inputs and not inputs[-1]:
        inputs.pop()
    stated = call.attributes.items()
    attributes: Dict[str, Any] = {key: value for key, value in stated if not isinstance(value, (list, tuple)) or value}
    return helper.make_node(name, inputs, outputs, domain=domain or None, **attributes)


def _infer(call: Call, schema: Any, node: Any) -> List[Any]:
    """Where onnx cannot tell, as for a size that depends on the data, a type is partly or wholly empty."""
    names = [(name, value) for name, value in zip(node.input, call.inputs) if value is not None]
    found = {}
    if schema and all(value.kind.tensor_type.elem_type for _, value in names):
        known = {name: value.weight for name, value in names if value.is_known and value.rank < 2}
        found = onnx.shape_inference.infer_node_outputs(schema, node, {name: v.kind for name, v in names}, known)
    return [found.get(name, onnx.TypeProto()) for name in node.output]


def node_for(call: Call, outputs: Sequence[str]) -> Tuple[Any, List[Any]]:
    """Returns a call as a node of the simplified graph, with the types of its outputs."""
    own, schema = _schema(call.operator, call.opset), _schema(call.operator, OPSET)
    attributes = dict(call.attributes)
    for name in attributes.keys() - schema.attributes.keys() if schema else ():
        value, default = attributes.pop(name), own.attributes[name].default_value if name in own.attributes else None
        if not (default and default.name) or helper.make_attribute(name, value) != default:
            raise Unsupported(f"has {name}={value}, which TKD cannot compile")
    node = _node(call._replace(attributes=attributes), [each.name if each else "" for each in call.inputs], outputs)
    return node, _infer(call, schema or own, node)


def definition_of(call: Call) -> Optional[Definition]:
    """Returns None for an operator that the standard does not define by others, or that is better kept."""
    schema = None if call.operator in _READ_WELL else _schema(call.operator, call.opset)
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        return None
    node = _node(call, [f"in{n}" if each else "" for n, each in enumerate(call.inputs)], ["out"] * call.outputs)
    if schema.has_function:
        content = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        kinds = [(each.kind if each else onnx.TypeProto()).SerializeToString() for each in call.inputs]
        opset = max(schema.context_dependent_function_opset_versions)
        content = schema.get_context_dependent_function_with_opset_version(opset, node.SerializeToString(), kinds)
    function = onnx.FunctionProto.FromString(content)
    if not function.node:
        return None
    values = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.name}
    values.update((each.name, each) for each in node.attribute)
    _bind(function.node, values, set(function.input) - {name for name, v in zip(function.input, call.inputs) if v})
    opset = next(each.version for each in function.opset_import if not domain_of(each))
    return Definition(list(function.input), list(function.node), list(function.output[: call.outputs]), opset)


def _bind(nodes: Any, attributes: Dict[str, Any], absent: Any) -> None:
    """Gives a definition's nodes the call's attributes, and leaves out the inputs that the call does."""
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind(attribute.g.node, attributes, absent)


class Folder:
    """Has ONNX Runtime compute calls on constants. A network's layers repeat most of them, so it remembers."""

    def __init__(self) -> None:
        self._results: Dict[bytes, List[np.ndarray]] = {}

    def evaluate(self, call: Call) -> List[np.ndarray]:
        """Returns no results for a call that reads more than small constants, or that ONNX Runtime cannot run."""
        schema = _schema(call.operator, call.opset)
        if not call.given or not schema or call.operator in _NEVER_FOLDED or "Sequence" in call.operator:
            return []
        if not all(value.is_known and value.size <= _LARGEST_FOLDED for value in call.given):
            return []
        inputs = [f"in{n}" if value else "" for n, value in enumerate(call.inputs)]
        node = _node(call, inputs, [f"out{n}" for n in range(call.outputs)])
        weights = [value.weight for value in call.given]
        graph = helper.make_graph([node], "fold", [], [onnx.ValueInfoProto(name=name) for name in node.output], weights)
        for weight, name in zip(graph.initializer, filter(None, inputs)):
            weight.name = name
        opsets = [helper.make_opsetid(node.domain, max(schema.since_version, min(call.opset, OPSET)))]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
        if model not in self._results:
            self._results[model] = self._run(call, schema, node, model)
        return self._results[model]

    def _run(self, call: Call, schema: Any, node: Any, model: bytes) -> List[np.ndarray]:
        try:
            shapes = [[size.dim_value for size in kind.tensor_type.shape.dim] for kind in _infer(call, schema, node)]
            if any(np.prod(shape) > _LARGEST_FOLDED for shape in shapes):
                return []
            results = open_session(model, 1, optimised=False).run(None, {})
        except Exception:  # its errors share no base class, and a rule or an engine may still know the operator
            return []
        return results if all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in results) else []
