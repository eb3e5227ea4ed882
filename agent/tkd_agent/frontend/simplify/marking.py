"""Brings every form of a quantised model to one: floats, with marks where they are rounded and on 8-bit weights.

A marked node has more inputs than the standard gives it, and only `frontend/narrow` reads those.

- `Clip(x, least, most, step)` also rounds to a whole number of steps. It stands for a quantisation and its reverse.
- `Conv(x, levels, bias, scales)` and `MatMul(x, levels, scales)` have integer weights, with a scale for each channel.

Every integer tensor is still computed as it is with no marks, and those that nothing then reads are dropped.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional

import numpy as np

from tkd_agent.frontend.simplify.rules import convolutions, quantised
from tkd_agent.frontend.simplify.values import Call, Graph, Unsettled, Value
from tkd_agent.frontend.simplify.windows import Window
from tkd_agent.frontend.weights import map_weight

_MOVES = "Concat", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose"


class _Real(NamedTuple):
    """What an integer tensor stands for: `value` is `step` times its distance from `zero`."""

    value: Value
    step: float
    zero: int


class _Weights(NamedTuple):
    """A float constant is `levels` times `scales`, which has the same rank."""

    levels: np.ndarray
    scales: np.ndarray

    def by_channel(self, axis: int) -> Optional[np.ndarray]:
        """Returns a scale for each place along an axis, unless they differ along another."""
        if self.scales.size not in (1, self.scales.shape[axis]):
            return None
        return np.broadcast_to(self.scales.ravel(), self.levels.shape[axis]).astype(np.float32)


def _is_byte(value: Value) -> bool:
    return value.dtype in (np.int8, np.uint8)


def _is_one_number(*values: Optional[Value]) -> bool:
    return all(value is None or (value.is_known and value.size == 1) for value in values)


class Marker:
    """The simplifier offers it each call before anything else. `folder` has the model's large weights."""

    def __init__(self, graph: Graph, folder: Path) -> None:
        self._graph, self._folder = graph, folder
        self._reals: Dict[str, _Real] = {}  # by the integer tensor's name
        self._weights: Dict[str, _Weights] = {}  # by the float one's
        self._rules: Dict[str, Callable[[Call], Optional[Value]]] = {
            "Cast": self._cast,
            "Conv": self._convolution,
            "ConvInteger": self._integer_convolution,
            "DequantizeLinear": self._dequantise,
            "Gemm": self._gemm,
            "MatMul": self._product,
            "MatMulInteger": self._integer_product,
            "QLinearConv": self._in_floats,
            "QLinearMatMul": self._in_floats,
            "QuantizeLinear": self._quantise,
            "Transpose": self._turned,
        }

    def replace(self, call: Call) -> List[Value]:
        """Returns a call's results, or none to leave it to the usual rules."""
        with suppress(Unsettled):
            found = self._rules[call.operator](call) if call.operator in self._rules else None
            return [found] if found else self._moved(call)
        return []

    def _rounded(self, x: Value, step: float, zero: int, dtype: np.dtype[Any]) -> Value:
        limits = np.iinfo(dtype)
        numbers = (limits.min - zero) * step, (limits.max - zero) * step, step
        least, most, size = (self._graph.constant(number, np.float32) for number in numbers)
        return self._graph.mark(Call(self._graph, "Clip", (x, least, most), {}), x, least, most, size)

    def _noted(self, integers: Value, real: _Real) -> Value:
        self._reals[integers.name] = real
        return integers

    def _quantise(self, call: Call) -> Optional[Value]:
        x, scale, zero = call.input(), call.input(1), call.optional(2)
        if x.dtype != np.float32 or not x.rank or (zero and not _is_byte(zero)) or call.get("output_dtype"):
            return None
        if x.weight is not None:  # as after training with quantisation
            return None if x.is_known else self._quantised_weights(call)
        if scale.size > 1:
            return None
        integers = quantised.quantise(call)
        assert isinstance(integers, Value)
        if _is_one_number(scale, zero) and scale.array.item() > 0:
            step, origin = float(scale.array.item()), int(call.numbers(2, [0])[0])
            return self._noted(integers, _Real(self._rounded(x, step, origin, integers.dtype), step, origin))
        steps = x / scale.reshape() + zero.reshape().cast(np.float32) if zero else x / scale.reshape()
        return self._noted(integers, _Real(self._rounded(steps, 1.0, 0, integers.dtype), 1.0, 0))

    def _quantised_weights(self, call: Call) -> Optional[Value]:
        if call.get("block_size"):
            return None
        zero, values = call.optional(2), map_weight(call.input().weight, self._folder)
        limits = np.iinfo(zero.dtype if zero else np.uint8)
        levels = np.rint(values / _spread(call, 1)) + _spread(call, 2)
        return self._graph.constant(levels.clip(limits.min, limits.max), limits.dtype)

    def _dequantise(self, call: Call) -> Optional[Value]:
        x, scale, zero = call.input(), call.input(1), call.optional(2)
        if not _is_byte(x) or scale.dtype != np.float32 or not x.rank or call.get("block_size"):
            return None
        if x.is_known:
            weights = _Weights(x.array.astype(np.int16) - _spread(call, 2), _spread(call, 1))
            return self._as_floats(weights)
        if not _is_one_number(scale, zero) or not scale.array.item() > 0:
            return None
        return self._real(x, float(scale.array.item()), int(call.numbers(2, [0])[0]))

    def _real(self, integers: Value, step: float, zero: int) -> Value:
        known = self._reals.get(integers.name)
        if known and (known.step, known.zero) == (step, zero):
            return known.value
        levels = known.value / known.step + known.zero if known else integers.cast(np.float32)
        return self._rounded((levels - zero) * step, step, zero, integers.dtype)

    def _as_floats(self, weights: _Weights) -> Value:
        floats = self._graph.constant(weights.levels * weights.scales, np.float32)
        self._weights[floats.name] = weights
        return floats

    def _turned(self, call: Call) -> Optional[Value]:
        weights = self._weights.get(call.input().name)
        return weights and self._as_floats(_Weights(*(each.transpose(call.get("perm")) for each in weights)))

    def _moved(self, call: Call) -> List[Value]:
        """The operator form moves and pools its integers, so the same is done to what they stand for."""
        data = call.given if call.operator == "Concat" else call.given[:1]
        if call.operator not in _MOVES or not all(each.name in self._reals and _is_byte(each) for each in data):
            return []
        reals = [self._reals[each.name] for each in data]
        if len({real[1:] for real in reals}) > 1 or (call.operator == "MaxPool" and call.outputs > 1):
            return []
        (_, step, zero), dtype = reals[0], data[0].dtype
        moved = self._graph.apply(call._replace(inputs=(*(real.value for real in reals), *call.inputs[len(data) :])))
        return [self._noted((x / step + zero).apply("Round").cast(dtype), _Real(x, step, zero)) for x in moved]

    def _cast(self, call: Call) -> Optional[Value]:
        real = self._reals.get(call.input().name)
        is_same = real and real[1:] == (1.0, 0) and call.get("to") == real.value.kind.tensor_type.elem_type
        return real.value if real and is_same else None

    def _convolution(self, call: Call) -> Optional[Value]:
        weights, bias = self._weights.get(call.input(1).name), call.optional(2)
        scales = weights.by_channel(0) if weights else None
        if weights is None or scales is None or (bias and not bias.is_known):
            return None
        stated = convolutions.RULES["Conv"](call)
        assert isinstance(stated, Call)
        levels, bias = self._graph.constant(weights.levels), bias or self._graph.constant(np.zeros_like(scales))
        return self._graph.mark(stated, call.input(), levels, bias, self._graph.constant(scales))

    def _product(self, call: Call) -> Optional[Value]:
        weights = self._weights.get(call.input(1).name)
        scales = weights.by_channel(1) if weights and weights.levels.ndim == 2 else None
        if weights is None or scales is None:
            return None
        return self._graph.mark(call, call.input(), *map(self._graph.constant, (weights.levels, scales)))

    def _gemm(self, call: Call) -> Optional[Value]:
        x, weights, bias = call.input(), call.input(1), call.optional(2)
        if weights.name not in self._weights:
            return None
        x, weights = (
            x.transpose(1, 0) if call.get("transA") else x,
            weights.transpose(1, 0) if call.get("transB") else weights,
        )
        result = (x @ weights) * call.get("alpha", 1.0)
        return result + bias * call.get("beta", 1.0) if bias else result

    def _in_floats(self, call: Call) -> Optional[Value]:
        x, x_scale, x_zero, weights, weight_scale, weight_zero, scale, zero, *bias = call.given
        if not weights.is_known or not _is_one_number(x_scale, x_zero, scale, zero) or scale.dtype != np.float32:
            return None
        is_product = call.operator == "QLinearMatMul"
        if is_product and weights.rank != 2:
            return None
        operands = [
            x.apply("DequantizeLinear", x_scale, x_zero),
            weights.apply("DequantizeLinear", weight_scale, weight_zero, axis=int(is_product)),
            *(each.cast(np.float32) * (x_scale.reshape() * weight_scale) for each in bias),
        ]
        result = self._graph.add("MatMul" if is_product else "Conv", *operands, **call.attributes)
        return result.apply("QuantizeLinear", scale, zero)

    def _centred(self, call: Call, axis: int) -> Value:
        """Returns the weights of an integer operator as floats, less their zero points along `axis`."""
        weights, zero = call.input(1), call.optional(3)
        ones = np.ones(zero.shape if zero else (), np.float32)
        return weights.apply("DequantizeLinear", ones, zero, axis=axis)

    def _as_sums(self, sums: Value, zero: Optional[Value], totals: np.ndarray) -> Value:
        """The input's zero point may be known only as the network runs. Each result has it times its weights' total."""
        sums = sums - zero.reshape().cast(np.float32) * totals.astype(np.float32) if zero else sums
        return self._noted(sums.apply("Round").cast(np.int32), _Real(sums, 1.0, 0))

    def _integer_product(self, call: Call) -> Optional[Value]:
        x, zero = call.input(), call.optional(2)
        if not call.input(1).is_known or call.input(1).rank != 2 or (zero and zero.size > 1):
            return None
        weights = self._centred(call, 1)
        return self._as_sums(self._real(x, 1.0, 0) @ weights, zero, weights.array.sum(axis=0, dtype=float))

    def _integer_convolution(self, call: Call) -> Optional[Value]:
        x, zero = call.input(), call.optional(2)
        if not call.input(1).is_known or (zero and zero.size > 1):
            return None
        levels, filters, window = (
            self._real(x, 1.0, 0),
            self._centred(call, 0),
            Window.over(call, call.input(1).shape[2:]),
        )
        attributes = call.attributes
        if zero and (window.before.any() or window.after.any()):  # the border holds the zero point
            origin = zero.reshape().cast(np.float32)
            padded = (levels - origin).pad([0, 0, *window.before], [0, 0, *window.after]) + origin
            levels = self._rounded(padded, 1.0, 0, x.dtype)
            attributes = {name: value for name, value in attributes.items() if name not in ("auto_pad", "pads")}
        totals = filters.array.sum(axis=tuple(range(1, x.rank)), dtype=float).reshape(-1, *[1] * (x.rank - 2))
        return self._as_sums(levels.apply("Conv", filters, **attributes), zero, totals)


def _spread(call: Call, position: int) -> np.ndarray:
    """Returns the constant scales or zero points of a call, with the rank of the tensor that they are for."""
    given, rank = call.optional(position), call.input().rank
    values = given.array if given else np.zeros(1, np.int8)
    shape = [1] * rank
    shape[call.get("axis", 1) % rank] = values.size
    return values.reshape(shape)
