"""Operators that read shapes, or that only move elements."""

from __future__ import annotations

import math
from typing import Dict

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, join


def _shape(call: Call) -> Replacement:
    return call.graph.constant(call.input().shape[call.get("start", 0) : call.get("end")], np.int64)


def _reshape(call: Call) -> Replacement:
    x, sizes = call.input(), call.numbers(1)
    if not call.get("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    return x if tuple(sizes) == x.shape else call.changed(x, sizes)


def _flatten(call: Call) -> Replacement:
    x, axis = call.input(), call.get("axis", 1)
    return None if axis == 1 and x.rank > 1 else x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(call: Call) -> Replacement:
    x = call.input()
    axes = sorted(axis % x.rank for axis in call.numbers(1)) or [n for n, size in enumerate(x.shape) if size == 1]
    return call.changed(x, axes) if axes else x


def _unsqueeze(call: Call) -> Replacement:
    x, axes = call.input(), call.numbers(1)
    return call.changed(x, sorted(axis % (x.rank + len(axes)) for axis in axes))


def _transpose(call: Call) -> Replacement:
    x = call.input()
    axes = list(call.get("perm", range(x.rank)[::-1]))
    return x if axes == sorted(axes) else call.changed(x, perm=axes)


def _concat(call: Call) -> Replacement:
    parts = [part for part in call.given if part.size]
    return parts[0] if len(parts) == 1 else call.changed(*parts, axis=call.get("axis") % call.input().rank)


def _split(call: Call) -> Replacement:
    x, count = call.input(), call.get("num_outputs", call.outputs)
    axis = call.get("axis", 0) % x.rank
    size = math.ceil(x.shape[axis] / count)
    sizes = call.numbers(1, np.diff(np.minimum(size * np.arange(count + 1), x.shape[axis])).tolist())
    if len(sizes) == call.outputs > 1 and min(sizes):
        return call.changed(x, sizes, axis=axis)
    return x.split(axis, sizes)


def _slice(call: Call) -> Replacement:
    """The engines get only forward steps, between bounds that lie within the tensor."""
    x, starts, forward = call.input(), call.numbers(1), []
    axes, steps = call.numbers(3, range(len(starts))), call.numbers(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, call.numbers(2), steps):
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step < 0 and len(kept) > 1:
            x = x.take(axis, kept)
        elif len(kept) < x.shape[axis]:
            first, last = (kept[0], kept[-1]) if kept else (0, -1)
            forward.append((first, last + 1, axis % x.rank, step if len(kept) > 1 else 1))
    return call.changed(x, *map(list, zip(*forward))) if forward else x


def _pad(call: Call) -> Replacement:
    x, mode, sizes = call.input(), call.get("mode", "constant"), call.numbers(1)
    sides = np.zeros((2, x.rank), int)
    sides[:, call.numbers(3, range(x.rank))] = np.reshape(sizes, (2, -1))
    for axis, (before, after) in enumerate(sides.T.tolist()):
        x = x.slice(axis, max(-before, 0), x.shape[axis] + min(after, 0))
    sides = np.maximum(sides, 0)
    if mode == "constant":
        filling = call.optional(2)
        return call.changed(x, sides.ravel().tolist(), filling and filling.reshape()) if sides.any() else x
    for axis, (before, after) in enumerate(sides.T.tolist()):
        if before or after:
            sources = np.pad(np.arange(x.shape[axis]), (before, after), mode)
            x = join(axis, [x.take(axis, sources[:before]), x, x.take(axis, sources[len(sources) - after :])])
    return x


def _expand(call: Call) -> Replacement:
    x = call.input()
    shape = np.broadcast_shapes(x.shape, tuple(call.numbers(1)))
    return x if shape == x.shape else call.changed(x, list(shape))


def _eye_like(call: Call) -> Replacement:
    x = call.input()
    eye = call.graph.constant(np.eye(x.shape[0], x.shape[1], call.get("k", 0)), x.dtype)
    return eye.apply("Cast", to=call.get("dtype")) if call.get("dtype") else eye


def _dropout(call: Call) -> Replacement:
    """One that really drops gives other outputs at every run, and the check has refused it."""
    x = call.input()
    return [x, call.graph.constant(np.ones(x.shape, bool))] if call.outputs > 1 else x


def _cast(call: Call) -> Replacement:
    x = call.input()
    return x if call.get("to") == x.kind.tensor_type.elem_type else None


RULES: Dict[str, Rule] = {
    "Cast": _cast,
    "CastLike": lambda call: call.input().apply("Cast", to=call.input(1).kind.tensor_type.elem_type),
    "Concat": _concat,
    "Dropout": _dropout,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: call.graph.constant(call.input().size, np.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
