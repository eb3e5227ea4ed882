"""Gathers and scatters. With constant indices, most are slices and concatenations, which the engines fuse."""

from __future__ import annotations

import math
from typing import Dict, List, Optional

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Value, join

_REDUCTIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_MOST_COLLISIONS = 16  # of updates to one element, each of which costs a pass over the tensor


def _from_the_start(indices: Value, sizes: List[int]) -> Value:
    """A negative index counts from the end. `sizes` has one size, or one for each place along the last axis."""
    indices = indices.cast(np.int64)
    ends = indices.graph.constant(sizes[0] if len(sizes) == 1 else sizes, np.int64)
    return indices.apply("Less", 0).apply("Where", indices + ends, indices)


def _gather(call: Call) -> Replacement:
    x, indices = call.given
    axis = call.get("axis", 0) % x.rank
    if not indices.is_known:
        return call.changed(x, indices, axis=axis)
    return call.changed(x, indices.array.astype(np.int64) % max(x.shape[axis], 1), axis=axis)


def _element_positions(x: Value, indices: Value, axis: int) -> Value:
    """Returns the place in the flattened tensor of each element that GatherElements or ScatterElements means."""
    places = list(np.indices(indices.shape))
    places[axis] = np.zeros_like(places[axis])
    step = math.prod(x.shape[axis % x.rank + 1 :])
    return _from_the_start(indices, [x.shape[axis]]) * step + np.asarray(
        np.ravel_multi_index(places, x.shape), np.int64
    )


def _slice_positions(indices: Value, sizes: List[int]) -> Value:
    """Returns the number of the slice that each row of GatherND's or ScatterND's indices means."""
    steps = np.array([math.prod(sizes[n + 1 :]) for n in range(len(sizes))], np.int64)
    return (_from_the_start(indices, sizes) * steps).apply("ReduceSum", [-1], keepdims=0)


def _gather_elements(call: Call) -> Replacement:
    x, indices = call.given
    return x.reshape(-1).take(0, _element_positions(x, indices, call.get("axis", 0)))


def _gather_slices(call: Call) -> Replacement:
    x, indices = call.given
    batches = call.get("batch_dims", 0)
    end = batches + indices.shape[-1]
    positions = _slice_positions(indices, list(x.shape[batches:end]))
    if batches:
        starts = np.arange(math.prod(x.shape[:batches])) * math.prod(x.shape[batches:end])
        positions = positions + starts.reshape(*x.shape[:batches], *[1] * (positions.rank - batches))
    return x.reshape(-1, *x.shape[end:]).take(0, positions)


def _as_box(x: Value, positions: np.ndarray, updates: Value) -> Optional[Value]:
    """PyTorch writes `x[a:b, c:d] = y` as a scatter with every index. This finds those slices again."""
    places = np.unravel_index(positions, x.shape)
    starts, ends = [int(each.min()) for each in places], [int(each.max()) + 1 for each in places]
    box = np.arange(x.size).reshape(x.shape)[tuple(map(slice, starts, ends))]
    if not np.array_equal(box.ravel(), positions):
        return None
    result = updates.reshape(*box.shape)
    for axis in reversed(range(x.rank)):
        around = x.apply("Slice", starts[:axis], ends[:axis]) if axis else x
        result = join(
            axis, [around.slice(axis, 0, starts[axis]), result, around.slice(axis, ends[axis], x.shape[axis])]
        )
    return result


def _scatter_to(x: Value, positions: np.ndarray, updates: Value, reduction: str) -> Optional[Value]:
    """`positions` are those of the updates in the flattened tensor. It returns None where too many of them meet."""
    if reduction not in _REDUCTIONS:
        sources = np.arange(x.size)
        sources[positions] = x.size + np.arange(len(positions))
        both = [x.reshape(-1), updates.reshape(-1)]
        return _as_box(x, positions, updates) or join(0, both).take(0, sources.reshape(x.shape))
    left = np.arange(len(positions))
    for _ in range(_MOST_COLLISIONS):
        targets, firsts = np.unique(positions[left], return_index=True)
        sources = np.full(x.size, -1).reshape(x.shape)
        sources.flat[targets], left = left[firsts], np.delete(left, firsts)
        combined = x.apply(_REDUCTIONS[reduction], updates.reshape(-1).take(0, np.maximum(sources, 0)))
        x = x.graph.add("Where", sources >= 0, combined, x)
        if not len(left):
            return x
    return None


def _scatter_elements(call: Call) -> Replacement:
    x, indices, updates = call.given
    axis = call.get("axis", 0) % x.rank
    if indices.is_known:
        positions = _element_positions(x, indices, axis).array.ravel()
        return _scatter_to(x, positions, updates, call.get("reduction", "none")) if len(positions) else x
    return call.changed(x, _from_the_start(indices, [x.shape[axis]]), updates, **{**call.attributes, "axis": axis})


def _scatter_slices(call: Call) -> Replacement:
    x, indices, updates = call.given
    sizes = x.shape[: indices.shape[-1]]
    if not indices.is_known:
        return call.changed(x, _from_the_start(indices, list(sizes)), updates, **call.attributes)
    length = x.size // math.prod(sizes)
    slices = np.ravel_multi_index(tuple(indices.array.reshape(-1, len(sizes)).T), sizes, mode="wrap")
    positions = np.add.outer(slices * length, np.arange(length)).ravel()
    return _scatter_to(x, positions, updates, call.get("reduction", "none")) if len(positions) else x


def _one_hot(call: Call) -> Replacement:
    indices, depth, values = call.input(), int(call.numbers(1)[0]), call.input(2)
    axis = call.get("axis", -1) % (indices.rank + 1)
    indices = _from_the_start(indices, [depth]).apply("Unsqueeze", [axis])
    is_hot = indices.apply("Equal", indices.along(axis, np.arange(depth)))
    return is_hot.apply("Where", values.take(0, 1), values.take(0, 0))


def _compress(call: Call) -> Replacement:
    x, kept = call.input(), np.flatnonzero(call.input(1).array)
    return x.take(call.get("axis"), kept) if "axis" in call.attributes else x.reshape(-1).take(0, kept)


def _triangle(call: Call) -> Replacement:
    x, (diagonal,) = call.input(), call.numbers(1, [0])
    kept = (np.triu if call.get("upper", 1) else np.tril)(np.ones(x.shape[-2:], bool), diagonal)
    return call.graph.add("Where", kept, x, 0)


def _reverse_sequence(call: Call) -> Replacement:
    x, time, batch = call.input(), call.get("time_axis", 0), call.get("batch_axis", 1)
    lengths = call.input(1).reshape(-1, *[1] * (x.rank - 1 - batch))
    steps = x.along(time, np.arange(x.shape[time]), np.int64)
    sources = steps.apply("Less", lengths).apply("Where", lengths - 1 - steps, steps)
    return x.apply("GatherElements", sources.apply("Expand", list(x.shape)), axis=time)


def _cumulative_sum(call: Call) -> Replacement:
    """The engines get a forward sum that includes its own element."""
    x = call.input()
    axis = call.numbers(1)[0] % x.rank
    length = x.shape[axis]
    if call.get("reverse"):
        backwards = range(length)[::-1]
        return (
            x.take(axis, backwards)
            .apply("CumSum", call.input(1), exclusive=call.get("exclusive", 0))
            .take(axis, backwards)
        )
    if call.get("exclusive"):
        x = x.slice(axis, 0, length - 1).pad(np.eye(x.rank, dtype=int)[axis], [0] * x.rank)
    return call.changed(x, np.array(axis, np.int64))


RULES: Dict[str, Rule] = {
    "Compress": _compress,
    "CumSum": _cumulative_sum,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_slices,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_slices,
    "Trilu": _triangle,
}
