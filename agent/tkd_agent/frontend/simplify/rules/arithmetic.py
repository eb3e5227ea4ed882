"""Elementwise operators, reductions and products, and those of them that ONNX Runtime fuses."""

from __future__ import annotations

import math
import re
from functools import reduce
from typing import Any, Dict, Sequence

import numpy as np
from numpy.polynomial.legendre import leggauss

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Unsupported, Value, total

# The attributes that ONNX Runtime's fused operators, and recurrent layers, give by position.
_PARAMETERS = {"Elu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "LeakyRelu": ["alpha"], "Selu": ["alpha", "gamma"]}
_PARAMETERS["ThresholdedRelu"] = ["alpha"]
_LARGEST_DETERMINANT = 4  # rows


def activated(x: Value, name: str, parameters: Sequence[float] = ()) -> Value:
    """Applies the activation of that name."""
    if name == "Clip":
        return x.apply(name, *parameters)
    return x.apply(name, **dict(zip(_PARAMETERS.get(name, ()), parameters)))


def gelu(x: Value, by_tanh: bool = False) -> Value:
    """Returns the Gaussian error linear unit, or its approximation."""
    if by_tanh:
        return x * (((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)).apply("Tanh") + 1) * 0.5
    return x * ((x * math.sqrt(0.5)).apply("Erf") + 1) * 0.5


def _softplus(call: Call) -> Replacement:
    """log(1 + exp(x)) overflows for a large x, and loses all the digits of a small result.

    What it adds to the ReLU is the integral of 1 / (exp|x| + t) over t from 0 to 1, and Gauss's rule gives that.
    """
    x = call.input()
    rise, (points, weights) = x.apply("Abs").apply("Exp"), leggauss(11 if x.dtype == np.float64 else 5)
    terms = [call.graph.add("Div", w / 2, rise + (t + 1) / 2) for t, w in zip(points.tolist(), weights.tolist())]
    return x.apply("Relu") + total(terms)


def _prelu(call: Call) -> Replacement:
    x = call.input()
    return x.apply("Max", 0) + x.apply("Min", 0) * call.input(1)


def _clip(call: Call) -> Replacement:
    x, least, most = call.input(), call.optional(1), call.optional(2)
    if least and most and x.dtype.kind == "f" and least.is_known and most.is_known and least.array <= most.array:
        return call.changed(x, least.reshape(), most.reshape())
    for bound, operator in ((least, "Max"), (most, "Min")):
        x = x.apply(operator, bound) if bound else x
    return x


def _pow(call: Call) -> Replacement:
    """TVM calls the C library for each element, and wants both operands of one type."""
    x, exponent = call.given
    if exponent.is_known and exponent.size == 1 and exponent.rank <= x.rank:
        power = exponent.array.item()
        if power in (1, 3, 4) or (power == 2 and x.dtype.kind != "f"):
            return reduce(Value.__mul__, [x] * int(power))
    if x.dtype.kind == "f":
        return call.changed(x, exponent.cast(x.dtype))
    return x.cast(np.float64).apply("Pow", exponent).cast(x.dtype)


def _is_infinite(call: Call) -> Replacement:
    x = call.input()
    signs = [sign for sign, name in ((-1, "detect_negative"), (1, "detect_positive")) if call.get(name, 1)]
    found = [x.apply("Equal", sign * math.inf) for sign in signs] or [x.apply("Less", x)]
    return reduce(lambda one, other: one.apply("Or", other), found)


def _in_pairs(operator: str) -> Rule:
    def rule(call: Call) -> Replacement:
        if call.operator == operator and len(call.given) == 2:
            return None
        return reduce(lambda one, other: one.apply(operator, other), call.given)

    return rule


def _reduce(call: Call) -> Replacement:
    """The engines get a plain sum, product, mean, maximum or minimum, over axes that are given and in order."""
    x, name, keeps = call.input(), call.operator[len("Reduce") :], call.get("keepdims", 1)
    axes = sorted({axis % x.rank for axis in (call.numbers(1) if name == "Sum" else call.get("axes", ()))})
    if not axes and not call.get("noop_with_empty_axes"):
        axes = list(range(x.rank))

    def over(values: Value, operator: str = "Sum", keeps: int = keeps) -> Value:
        if not axes:
            return values
        if operator == "Sum":
            return values.apply("ReduceSum", axes, keepdims=keeps)
        return values.apply(f"Reduce{operator}", axes=axes, keepdims=keeps)

    def in_floats(values: Value, operator: str) -> Value:
        return (values if values.dtype.kind == "f" else values.cast(np.float64)).apply(operator).cast(x.dtype)

    if name == "LogSumExp":
        largest = over(x, "Max", keeps=1)
        largest = call.graph.add("Where", largest.apply("Abs").apply("Less", math.inf), largest, 0)
        sums = over((x - largest).apply("Exp"))
        return sums.apply("Log") + largest.reshape(*sums.shape)
    if name in ("L1", "SumSquare"):
        return over(x.apply("Abs") if name == "L1" else x * x)
    if name in ("L2", "LogSum"):
        return in_floats(over(x * x), "Sqrt") if name == "L2" else in_floats(over(x), "Log")
    if not axes:
        return x
    if x.dtype == bool:
        return over(x.cast(np.uint8), name).cast(bool)
    return call.changed(x, axes, keepdims=keeps) if name == "Sum" else call.changed(x, axes=axes, keepdims=keeps)


def _along_one_axis(call: Call) -> Replacement:
    """Before opset 13, these take all the axes from theirs on as one."""
    x = call.input()
    axis = call.get("axis", 1 if call.opset < 13 else -1) % x.rank
    if call.opset < 13 and x.shape[axis] != math.prod(x.shape[axis:]):
        return x.reshape(-1, math.prod(x.shape[axis:])).apply(call.operator, axis=1).reshape(*x.shape)
    if call.operator == "Hardmax":
        positions = x.along(axis, np.arange(x.shape[axis]), np.int64)
        return x.apply("ArgMax", axis=axis).apply("Equal", positions).cast(x.dtype)
    if call.operator == "LogSoftmax":  # the Ansor engine would take the logarithm of a softmax, which underflows
        shifted = x - x.apply("ReduceMax", axes=[axis], keepdims=1)
        return shifted - shifted.apply("Exp").apply("ReduceSum", [axis], keepdims=1).apply("Log")
    return call.changed(x, axis=axis)


def _arg_extreme(call: Call) -> Replacement:
    x, keeps = call.input(), call.get("keepdims", 1)
    axis = call.get("axis", 0) % x.rank
    if not call.get("select_last_index"):
        return call.changed(x, axis=axis, keepdims=keeps)
    last = x.shape[axis] - 1
    return last - x.take(axis, range(last, -1, -1)).apply(call.operator, axis=axis, keepdims=keeps)


def _top_k(call: Call) -> Replacement:
    """The Ansor engine fails on the smallest elements, so it gets the largest of their opposites."""
    x = call.input()
    if call.get("largest", 1) or x.dtype.kind == "u":
        return None

    def opposite(values: Value) -> Value:
        return -values if x.dtype.kind == "f" else -1 - values  # the least integer has no negative

    largest = call.changed(opposite(x), call.input(1), **{**call.attributes, "largest": 1})
    values, *indices = call.graph.keep(largest)
    return [opposite(values), *indices]


def _determinant(call: Call) -> Replacement:
    x = call.input()
    side = x.shape[-1]
    if side > _LARGEST_DETERMINANT:
        raise Unsupported(f"has over {_LARGEST_DETERMINANT} rows")

    def minor(columns: Sequence[int]) -> Value:
        row = x.take(-2, side - len(columns))
        if len(columns) == 1:
            return row.take(-1, columns[0])
        others = ([*columns[:n], *columns[n + 1 :]] for n in range(len(columns)))
        return total([row.take(-1, columns[n]) * minor(rest) * (-1) ** n for n, rest in enumerate(others)])

    return minor(range(side))


def _product(call: Call) -> Replacement:
    """The MetaSchedule engine fails on the inner product of two vectors."""
    is_inner = re.fullmatch(r"(\w),\1(->)?", call.get("equation", "i,i").replace(" ", ""))
    if not is_inner or [each.rank for each in call.given] != [1, 1]:
        return None
    return (call.input(0) * call.input(1)).apply("ReduceSum", [0], keepdims=0)


def _with_bias(call: Call) -> Value:
    bias = call.optional(1)
    return call.input() + bias if bias else call.input()


def _fused_gemm(call: Call) -> Replacement:
    plain = {name: value for name, value in call.attributes.items() if not name.startswith("activation")}
    parameters = [
        call.get(name) for name in (f"activation_{n}" for n in ("alpha", "beta", "gamma")) if name in call.attributes
    ]
    return activated(call.graph.add("Gemm", *call.inputs, **plain), call.get("activation"), parameters)


def _fused_matmul(call: Call) -> Replacement:
    def operand(x: Value, letter: str) -> Value:
        x = x.move_axis(0, -2) if call.get(f"transBatch{letter}") else x
        return x.move_axis(-1, -2) if call.get(f"trans{letter}") and x.rank > 1 else x

    product, scale = operand(call.input(0), "A") @ operand(call.input(1), "B"), call.get("alpha", 1.0)
    return product if scale == 1 else product * scale


def _gated(x: Value, slope: Any) -> Value:
    return x * (x * slope).apply("Sigmoid")


_REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"

RULES: Dict[str, Rule] = {
    **{f"Reduce{name}": _reduce for name in _REDUCTIONS},
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _along_one_axis),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("Einsum", "MatMul"), _product),
    "Clip": _clip,
    "Det": _determinant,
    "Gelu": lambda call: gelu(call.input(), call.get("approximate") == "tanh"),
    "IsInf": _is_infinite,
    "Max": _in_pairs("Max"),
    "Mean": lambda call: total(call.given) / len(call.given),
    "Min": _in_pairs("Min"),
    "Pow": _pow,
    "PRelu": _prelu,
    "Softplus": _softplus,
    "Sum": _in_pairs("Add"),
    "Swish": lambda call: _gated(call.input(), call.get("alpha", 1.0)),
    "TopK": _top_k,
    "com.microsoft.BiasGelu": lambda call: gelu(_with_bias(call)),
    "com.microsoft.FastGelu": lambda call: gelu(_with_bias(call), by_tanh=True),
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.Gelu": lambda call: gelu(call.input()),
    "com.microsoft.QuickGelu": lambda call: _gated(call.input(), call.get("alpha", 1.702)),
}
