"""Operators on quantised tensors, as arithmetic on floats."""

from __future__ import annotations

from typing import Dict, Optional

import numpy as np
from onnx import helper

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Value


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


def _quantise(call: Call) -> Replacement:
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


RULES: Dict[str, Rule] = {
    "ConvInteger": _integer_convolution,
    "DequantizeLinear": _dequantise,
    "MatMulInteger": _integer_product,
    "QLinearConv": _requantised,
    "QLinearMatMul": _requantised,
    "QuantizeLinear": _quantise,
}
