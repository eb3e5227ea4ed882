"""Softmax over the last axis, in vectors. Neither TVM's schedule nor Ansor's sketches vectorise a long row."""

from __future__ import annotations

from typing import Any, List, Optional

from tvm import relay, te, tir

from tkd_agent.engines.ansor.graph.rewriting import call_operator, register_operator

_NAME = "tkd.softmax"
_LANES = 16


def _compute(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    (data,) = inputs
    *rows, length = data.shape
    vectors = (length + _LANES - 1) // _LANES

    def element(*at: Any) -> Any:
        column = at[-2] * _LANES + at[-1]
        return tir.if_then_else(column < length, data(*at[:-2], column), tir.const(float("-inf"), "float32"))

    def reduced(combine: Any, source: Any) -> Any:
        vector, lane = te.reduce_axis((0, vectors)), te.reduce_axis((0, _LANES))
        lanes = te.compute((*rows, _LANES), lambda *at: combine(source(*at[:-1], vector, at[-1]), vector), "lanes")
        return te.compute(rows, lambda *row: combine(lanes(*row, lane), lane), "row")

    padded = te.compute((*rows, vectors, _LANES), element, "padded")
    largest = reduced(te.max, padded)
    powers = te.compute(padded.shape, lambda *at: te.exp(padded(*at) - largest(*at[:-2])), "powers")
    total = reduced(te.sum, powers)
    return [
        te.compute(data.shape, lambda *at: powers(*at[:-1], at[-1] // _LANES, at[-1] % _LANES) * (1 / total(*at[:-1])))
    ]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    (output,) = outputs
    schedule = te.create_schedule(output.op)
    last = schedule[output]
    row = last.fuse(*output.op.axis[:-1])
    last.parallel(row)
    whole = int(output.shape[-1]) % _LANES == 0  # or LLVM is left to vectorise the two copies
    if whole:
        last.vectorize(last.split(output.op.axis[-1], _LANES)[1])
    for stage in schedule.stages:
        name = stage.op.name
        if name == "padded" and whole:
            stage.compute_inline()
        elif name in ("padded", "powers", "lanes", "row"):
            stage.compute_at(last, row)
        if name == "lanes":
            stage.reorder(*stage.op.reduce_axis, stage.op.axis[-1])
        if name in ("powers", "lanes"):
            stage.vectorize(stage.op.axis[-1])
    return schedule


def in_vectors(call: Any, data: Any) -> Optional[Any]:
    """Returns what takes the place of a typed `nn.softmax`, or None if it does not suit."""
    shape = call.checked_type.concrete_shape
    suits = len(shape) > 1 and call.attrs.axis in (-1, len(shape) - 1) and shape[-1] >= _LANES
    return call_operator(_NAME, [data], shape) if suits and call.checked_type.dtype == "float32" else None


def register() -> None:
    """Defines the operator in Relay."""
    register_operator(_NAME, _compute, _schedule, relay.op.OpPattern.OPAQUE)
