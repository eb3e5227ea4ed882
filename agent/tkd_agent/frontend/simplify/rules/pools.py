"""Pools. The engines get those with plain windows and stated padding, and any other is made of slices."""

from __future__ import annotations

import math
from functools import reduce
from typing import Dict, Tuple

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Value, stack, total
from tkd_agent.frontend.simplify.windows import Window


def _windows(call: Call) -> Tuple[Window, Window]:
    """Returns the stated window, and one with the further padding that `ceil_mode` asks for."""
    window, image = Window.over(call, call.get("kernel_shape")), np.array(call.input().shape[2:])
    if not call.get("ceil_mode"):
        return window, window
    last = -(-(image + window.before + window.after - window.reach) // window.strides) * window.strides
    last = np.where(last < image + window.before, last, last - window.strides)  # no window starts past the image
    return window, window._replace(after=np.maximum(last + window.reach - image - window.before, 0))


def _is_plain(x: Value, window: Window) -> bool:
    within = max(window.before - window.sizes) < 0 and max(window.after - window.sizes) < 0
    return bool(x.rank <= 5 and max(window.dilations) == 1 and within and x.dtype.kind == "f")


def _max_pool(call: Call) -> Replacement:
    x, (_, window) = call.input(), _windows(call)
    if call.outputs == 1 and _is_plain(x, window):
        return call.changed(x, **window.attributes)
    taps = list(window.taps(x, -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min))
    largest = reduce(lambda one, other: one.apply("Max", other), taps)
    if call.outputs == 1:
        return largest
    image = x.shape[2:]
    positions = np.arange(math.prod(image)).reshape(image, order="F" if call.get("storage_order") else "C")
    sources = stack(0, list(window.taps(call.graph.constant(positions[None, None]), 0)))
    first = stack(0, taps).apply("ArgMax", axis=0)
    picked = first.apply("Equal", sources.along(0, np.arange(len(taps)))).cast(np.int64) * sources
    starts = math.prod(image) * np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(image))
    return [largest, picked.apply("ReduceSum", [0], keepdims=0) + starts]


def _sums(x: Value, window: Window) -> Value:
    if _is_plain(x, window):
        return x.apply("AveragePool", count_include_pad=1, **window.attributes) * int(window.sizes.prod())
    return total(list(window.taps(x, 0)))


def _average_pool(call: Call) -> Replacement:
    """The padding that `ceil_mode` adds never counts."""
    x, (stated, window), counts_padding = call.input(), _windows(call), call.get("count_include_pad", 0)
    if _is_plain(x, window) and not (counts_padding and any(window.after > stated.after)):
        return call.changed(x, count_include_pad=counts_padding, **window.attributes)
    counts = np.ones(())
    for axis, (size, places) in enumerate(zip(x.shape[2:], window.places(x.shape[2:]))):
        starts = np.arange(places)[:, None] * window.strides[axis] - window.before[axis]
        read = starts + np.arange(window.sizes[axis]) * window.dilations[axis]
        first, end = (-stated.before[axis], size + stated.after[axis]) if counts_padding else (0, size)
        counts = np.multiply.outer(counts, ((read >= first) & (read < end)).sum(axis=1))
    return _sums(x, window) / counts.astype(x.dtype)


def _lp_pool(call: Call) -> Replacement:
    x, power = call.input(), call.get("p", 2)
    powers = x.apply("Abs").apply("Pow", power)
    if call.operator == "GlobalLpPool":
        return powers.apply("ReduceSum", list(range(2, x.rank))).apply("Pow", 1 / power)
    return _sums(powers, _windows(call)[1]).apply("Pow", 1 / power)


def _global_pool(operator: str) -> Rule:
    return lambda call: (
        None if call.input().rank == 4 else call.input().apply(operator, axes=[*range(2, call.input().rank)])
    )


def _max_unpool(call: Call) -> Replacement:
    x, window = call.input(), Window.stated(call, call.get("kernel_shape"))
    image = (np.array(x.shape[2:]) - 1) * window.strides + window.sizes - window.before - window.after
    shape = call.numbers(2, [*x.shape[:2], *image.tolist()])
    zeros = call.graph.constant(np.zeros(math.prod(shape), x.dtype))
    return zeros.apply("ScatterElements", call.input(1).reshape(-1), x.reshape(-1)).reshape(*shape)


RULES: Dict[str, Rule] = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": _global_pool("ReduceMean"),
    "GlobalLpPool": _lp_pool,
    "GlobalMaxPool": _global_pool("ReduceMax"),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
