"""Operators on quantised tensors, as arithmetic on floats."""

from __future__ import annotations

from typing import Dict, List, Optional

import numpy as np
from onnx import helper

from tkd_agent.frontend.simplify.values import OPSET, Call, Replacement, Rule, Value, join


def _centred(x: Value, zero: Optional[Value], axis: int) -> Value:
    """Returns a quantised tensor less its zero point, which may be one for each place along `axis`."""
    return x.cast(np.int32) - _along(x, zero, axis).cast(np.int32) if zero else x.cast(np.int32)


def _along(x: Value, values: Value, axis: int) -> Value:
    if values.size == 1:
        return values.reshape()
    return values.reshape(-1, *[1] * (x.rank - 1 - axis % x.rank)) if values.rank == 1 else values


def _quantised(real: Value, zero: Value) -> Value:
    limits = np.iinfo(zero.dtype)
    return (real.apply("Round") + zero.cast(real.dtype)).clip(int(limits.min), int(limits.max)).cast(zero.dtype)


def _integer_convolution(call: Call) -> Value:
    """The sums are floats, which are exact up to 2^24, and which the search can tune."""
    x, filters = _centred(call.input(0), call.optional(2), 1), _centred(call.input(1), call.optional(3), 0)
    return x.cast(np.float32).apply("Conv", filters.cast(np.float32), **call.attributes).apply("Round").cast(np.int32)


def _integer_product(call: Call) -> Value:
    first, second = _centred(call.input(0), call.optional(2), -2), _centred(call.input(1), call.optional(3), -1)
    return (first.cast(np.float32) @ second.cast(np.float32)).cast(np.int32)


def _requantised(call: Call) -> Replacement:
    x, x_scale, x_zero, weights, weight_scale, weight_zero, scale, zero, *bias = call.given
    integers, is_product = call._replace(inputs=(x, weights, x_zero, weight_zero)), call.operator == "QLinearMatMul"
    sums = _integer_product(integers) if is_product else _integer_convolution(integers)
    sums = sums + _along(sums, bias[0], 1) if bias else sums
    scales = _along(sums, x_scale, -2), _along(sums, weight_scale, -1 if is_product else 1), scale.reshape()
    of_x, of_weights, of_result = (each.cast(np.float32) for each in scales)
    return _quantised(sums.cast(np.float32) * (of_x * of_weights / of_result), zero.reshape())


def _by_element(call: Call, values: Value) -> Value:
    """Spreads a scale or a zero point, which is for the whole tensor, for each place along an axis, or for blocks."""
    x, axis, block = call.input(), call.get("axis", 1), call.get("block_size")
    return values.take(axis, np.arange(x.shape[axis]) // block) if block else _along(x, values, axis)


def quantise(call: Call) -> Replacement:
    x, zero, stated = call.input(), call.optional(2), call.get("output_dtype")
    zero = zero or call.graph.constant(0, helper.tensor_dtype_to_np_dtype(stated) if stated else np.uint8)
    if zero.dtype.kind not in "iu":
        return None
    real = (x / _by_element(call, call.input(1)).cast(x.dtype)).cast(np.float32)
    return _quantised(real, _by_element(call, zero) if call.optional(2) else zero)


def _dequantise(call: Call) -> Replacement:
    x, scale, zero = call.input(), call.input(1), call.optional(2)
    if x.dtype.kind not in "iu":
        return None
    steps = x.cast(np.int32) - _by_element(call, zero).cast(np.int32) if zero else x
    return (steps.cast(np.float32) * _by_element(call, scale).cast(np.float32)).cast(scale.dtype)


def _reals(call: Call, *firsts: int) -> List[Value]:
    """Dequantises each of some inputs by the two that follow it."""
    return [call.graph.add("DequantizeLinear", *call.inputs[first : first + 3]) for first in firsts]


def _result(call: Call, real: Value, position: int, like: Value) -> Value:
    """Quantises a result by the input at `position` and the next. With no zero point it has the type of `like`."""
    return real.apply("QuantizeLinear", call.input(position), call.optional(position + 1) or np.zeros((), like.dtype))


def _in_floats(operator: str, operands: int = 1) -> Rule:
    """ONNX Runtime's own operators take each operand with a scale and a zero point, and then the result's."""

    def rule(call: Call) -> Replacement:
        x, *others = _reals(call, *range(0, 3 * operands, 3))
        attributes = dict(call.attributes)
        is_turned, opset = attributes.pop("channels_last", 0), attributes.pop("opset", OPSET)
        inputs = x.move_axis(-1, 1) if is_turned else x, *others
        (real,) = call.graph.apply(Call(call.graph, operator, inputs, attributes, opset=opset))
        return _result(call, real.move_axis(1, -1) if is_turned else real, 3 * operands, call.input())

    return rule


def _concatenation(call: Call) -> Replacement:
    return _result(call, join(call.get("axis"), _reals(call, *range(2, len(call.inputs), 3))), 0, call.input(2))


def _where(call: Call) -> Replacement:
    return _result(call, call.input().apply("Where", *_reals(call, 1, 4)), 7, call.input(1))


def _gemm(call: Call) -> Replacement:
    (x,), bias, axis = _reals(call, 0), call.optional(6), 0 if call.get("transB") else 1
    weights = call.graph.add("DequantizeLinear", *call.inputs[3:6], axis=axis)
    scale = call.input(1).reshape() * call.input(4) * call.get("alpha", 1.0)
    real = x.apply("Gemm", weights, bias and bias.cast(np.float32) * scale, **call.attributes)
    return _result(call, real, 7, call.input()) if call.optional(7) else real


def _scaled_product(call: Call) -> Replacement:
    x, weights, x_scale, weight_scale, x_zero, weight_zero, bias = map(call.optional, range(7))
    sums = call.graph.add("MatMulInteger", x, weights, x_zero, weight_zero).cast(np.float32)
    real = sums * call.graph.add("Mul", x_scale, weight_scale)
    return real + bias if bias else real


def _dynamic_product(call: Call) -> Replacement:
    x, scale, zero = call.graph.apply(Call(call.graph, "DynamicQuantizeLinear", call.inputs[:1], {}, outputs=3))
    weights, weight_scale, weight_zero, bias = map(call.optional, range(1, 5))
    return _scaled_product(call._replace(inputs=(x, weights, scale, weight_scale, zero, weight_zero, bias)))


def _as_standard(call: Call) -> Replacement:
    return call.graph.add(call.operator.rpartition(".")[2], *call.inputs, **call.attributes)


_OF_ONE = "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"

RULES: Dict[str, Rule] = {
    **{f"com.microsoft.QLinear{name}": _in_floats(name) for name in _OF_ONE},
    **{f"com.microsoft.QLinear{name}": _in_floats(name, operands=2) for name in ("Add", "Mul")},
    "com.microsoft.DequantizeLinear": _as_standard,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_product,
    "com.microsoft.MatMulIntegerToFloat": _scaled_product,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearConcat": _concatenation,
    "com.microsoft.QLinearWhere": _where,
    "com.microsoft.QuantizeLinear": _as_standard,
    "ConvInteger": _integer_convolution,
    "DequantizeLinear": _dequantise,
    "MatMulInteger": _integer_product,
    "QLinearConv": _requantised,
    "QLinearMatMul": _requantised,
    "QuantizeLinear": quantise,
}
