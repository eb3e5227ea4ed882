"""What TKD's own Relay operators and passes share."""

from __future__ import annotations

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import tvm
from tvm import relay

ANCHOR = "computes "  # begins an operator's span, and the name of its ONNX node's first output follows


def in_order(body: Any) -> List[Any]:
    """Lists every node, after those that it reads."""
    nodes: List[Any] = []
    relay.analysis.post_order_visit(body, nodes.append)
    return nodes


def rewrite_calls(body: Any, rewrite: Callable[[Any, List[Any]], Any], renamed: Optional[Dict[Any, Any]] = None) -> Any:
    """`rewrite` gets each typed call and its new arguments, and returns what replaces it, or None.

    `renamed` gives variables that take the place of others.
    Relay's ExprMutator would overflow Python's stack on a deep network.
    """
    new = dict(renamed or {})
    for node in in_order(body):
        if isinstance(node, relay.Call):
            arguments = [new.get(argument, argument) for argument in node.args]
            replaced = rewrite(node, arguments)
            new[node] = relay.Call(node.op, arguments, node.attrs, span=node.span) if replaced is None else replaced
        elif isinstance(node, relay.Tuple):
            new[node] = relay.Tuple([new.get(field, field) for field in node.fields])
        elif isinstance(node, relay.TupleGetItem):
            new[node] = relay.TupleGetItem(new.get(node.tuple_value, node.tuple_value), node.index)
    return new.get(body, body)


def operator_name(call: Any) -> str:
    """Returns the name of the operator that a node calls, or an empty one for any other node."""
    return str(call.op.name) if isinstance(call, relay.Call) and isinstance(call.op, tvm.ir.Op) else ""


def anchors_of(function: Any) -> Tuple[str, ...]:
    """Returns the ONNX tensors that a fused function computes, as far as its operators have kept their spans."""
    spans = [str(node.span.source_name.name) for node in in_order(function.body) if operator_name(node) and node.span]
    return tuple(dict.fromkeys(span[len(ANCHOR) :] for span in spans if span.startswith(ANCHOR)))


def call_operator(name: str, arguments: List[Any], shape: Sequence[int], **attributes: Any) -> Any:
    """Calls an operator of `register_operator`, whose result has that shape."""
    return relay.Call(relay.op.get(name), arguments, tvm.ir.make_node("DictAttrs", shape=list(shape), **attributes))


def register_operator(
    name: str, compute: Callable[..., List[Any]], schedule: Callable[..., Any], pattern: int, inputs: int = 1
) -> None:
    """Defines an operator with its fixed schedule. Its result has the call's `dtype`, or its first operand's."""

    def result(types: Any, attributes: Any) -> Any:
        return relay.TensorType(attributes["shape"], str(attributes.get("dtype", types[0].dtype)))

    def strategy(*_: Any) -> Any:
        found = relay.op.OpStrategy()
        found.add_implementation(compute, schedule, name=name)
        return found

    relay.op.op.register(name)
    operator = relay.op.get(name)
    operator.set_num_inputs(inputs)
    operator.set_attrs_type_key("DictAttrs")
    operator.add_type_rel(name, result)
    relay.op.op.register_pattern(name, pattern)
    relay.op.op.register_stateful(name, False)
    relay.op.op.register_strategy(name, tvm.target.override_native_generic_func(name)(strategy))
