"""The other algorithms for a fused convolution or matrix product: Winograd's, another layout, and padded shapes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence, Tuple

from tvm import relay

from tkd_agent.engines.ansor.graph.importing import fuse
from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name, rewrite_calls
from tkd_agent.engines.ansor.operators import winograd
from tkd_agent.graph.algorithms import (
    CHANNELS_FIRST,
    PADDED,
    WINOGRAD,
    padded_columns,
    padded_rows,
    padding,
    suits_winograd,
)

_PRODUCTS = "nn.conv2d", "nn.dense", "nn.batch_matmul"

# The shape in which an algorithm wants the second operand, and the product, given such an operand.
_Rewrite = Tuple[Sequence[int], Callable[[Any], Any]]


class Alternatives(NamedTuple):
    group: str  # equal for the same product, whatever is fused after it
    weights: Optional[int]  # the position of the constant that each function takes in a form of its own
    functions: Dict[str, Any]


def _grown(operand: Any, shape: Sequence[int]) -> Any:
    own = operand.checked_type.concrete_shape
    return operand if own == tuple(shape) else relay.nn.pad(operand, padding(own, shape))


def _geometry(call: Any) -> Dict[str, Any]:
    return {name: getattr(call.attrs, name) for name in ("strides", "padding", "dilation", "kernel_size")}


def _channels_first(call: Any, filters: Any) -> Any:
    convolved = relay.nn.conv2d(relay.layout_transform(call.args[0], "NHWC", "NCHW"), filters, **_geometry(call))
    return relay.layout_transform(convolved, "NCHW", "NHWC")


def _convolution_algorithms(call: Any, lanes: int) -> Dict[str, _Rewrite]:
    def filled(extent: int) -> float:
        return extent / (math.ceil(extent / lanes) * lanes)

    height, width, inputs, outputs = call.args[1].checked_type.concrete_shape
    steps = [int(step) for step in (*call.attrs.strides, *call.attrs.dilation)]
    algorithms: Dict[str, _Rewrite] = {}
    if suits_winograd((height, width, inputs, outputs), steps):
        for name, tile in WINOGRAD.items():
            algorithms[name] = ((tile + 2) ** 2, outputs, inputs), partial(winograd.convolve, call, tile=tile)
    if steps[1] == 1 and filled(outputs) < 0.8 * filled(call.checked_type.concrete_shape[2]):
        algorithms[CHANNELS_FIRST] = (outputs, inputs, height, width), partial(_channels_first, call)
    return algorithms


def _padded_algorithm(call: Any, lanes: int) -> Dict[str, _Rewrite]:
    name, result = operator_name(call), call.checked_type.concrete_shape
    first, second = (list(operand.checked_type.concrete_shape) for operand in call.args)
    rows, columns = result[-2:]
    if name != "nn.conv2d":
        first[-2] = padded_rows(rows)
    transposed = name == "nn.dense" or (name == "nn.batch_matmul" and call.attrs.transpose_b)
    second[-2 if transposed else -1] = padded_columns(columns, lanes)

    def multiply(operand: Any) -> Any:
        if name == "nn.conv2d":
            product = relay.nn.conv2d(
                call.args[0], operand, data_layout="NHWC", kernel_layout="HWIO", **_geometry(call)
            )
        elif name == "nn.dense":
            product = relay.nn.dense(_grown(call.args[0], first), operand)
        else:
            product = relay.nn.batch_matmul(_grown(call.args[0], first), operand, transpose_b=transposed)
        return relay.strided_slice(product, [0] * len(result), list(result))

    same = [first, second] == [list(operand.checked_type.concrete_shape) for operand in call.args]
    return {} if same else {PADDED: (second, multiply)}


def alternatives(function: Any, constants: Sequence[bool], lanes: int) -> Optional[Alternatives]:
    parameters = list(function.params)
    call = next((node for node in in_order(function.body) if operator_name(node) in _PRODUCTS), None)
    if call is None or len({*call.args} & {*parameters}) < 2 or call.checked_type.dtype != "float32":
        return None
    position, convolves = parameters.index(call.args[1]), operator_name(call) == "nn.conv2d"
    if convolves and (call.attrs.data_layout, call.attrs.kernel_layout, int(call.attrs.groups)) != ("NHWC", "HWIO", 1):
        return None

    def rewritten(shape: Sequence[int], multiply: Callable[[Any], Any]) -> Any:
        given = parameters.copy()
        if constants[position]:
            operand = given[position] = relay.var("weights", shape=shape, dtype="float32")
        else:
            operand = _grown(call.args[1], shape)
        body = rewrite_calls(function.body, lambda node, _: multiply(operand) if node.same_as(call) else None)
        return fuse(relay.Function(given, body))

    algorithms = {
        **(_convolution_algorithms(call, lanes) if convolves and constants[position] else {}),
        **_padded_algorithm(call, lanes),
    }
    shapes = [operand.checked_type.concrete_shape for operand in call.args]
    group = f"{operator_name(call)} {shapes} {_geometry(call) if convolves else ''} {constants[position]}"
    functions = {name: rewritten(*algorithm) for name, algorithm in algorithms.items()}
    return Alternatives(group, position if constants[position] else None, functions) if functions else None
