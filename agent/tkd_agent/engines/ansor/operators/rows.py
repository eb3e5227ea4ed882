"""Softmax and means over the last axis, in vectors. Neither TVM's schedules nor Ansor's sketches vectorise a long row.

Each takes in the elementwise operators before it, such as an attention's mask, or the square in a variance.
"""

from __future__ import annotations

from typing import Any, List, Optional

from tvm import relay, te, tir

from tkd_agent.engines.ansor.graph.rewriting import call_operator, operator_name, register_operator

_SOFTMAX, _MEAN = "tkd.softmax", "tkd.mean"
_LANES = 16
_PADDED, _POWERS, _BY_LANE, _BY_ROW = "tkd_padded", "tkd_powers", "tkd_lanes", "tkd_row"  # the stages of one row


def _in_vectors(data: Any, filling: float) -> Any:
    *rows, length = data.shape

    def element(*at: Any) -> Any:
        column = at[-2] * _LANES + at[-1]
        return tir.if_then_else(column < length, data(*at[:-2], column), tir.const(filling, "float32"))

    return te.compute((*rows, (length + _LANES - 1) // _LANES, _LANES), element, _PADDED)


def _reduced(combine: Any, source: Any) -> Any:
    *rows, vectors, _ = source.shape
    vector, lane = te.reduce_axis((0, vectors)), te.reduce_axis((0, _LANES))
    lanes = te.compute((*rows, _LANES), lambda *at: combine(source(*at[:-1], vector, at[-1]), vector), _BY_LANE)
    return te.compute(rows, lambda *row: combine(lanes(*row, lane), lane), _BY_ROW)


def _softmax(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    padded = _in_vectors(inputs[0], float("-inf"))
    largest = _reduced(te.max, padded)
    powers = te.compute(padded.shape, lambda *at: te.exp(padded(*at) - largest(*at[:-2])), _POWERS)
    total = _reduced(te.sum, powers)

    def element(*at: Any) -> Any:
        return powers(*at[:-1], at[-1] // _LANES, at[-1] % _LANES) * (1 / total(*at[:-1]))

    return [te.compute(inputs[0].shape, element)]


def _mean(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    total, length = _reduced(te.sum, _in_vectors(inputs[0], 0)), int(inputs[0].shape[-1])
    return [te.compute(out_type.shape, lambda *at: total(*at[:-1]) / float(length))]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    (output,) = outputs
    schedule = te.create_schedule(output.op)
    last = schedule[output]
    row = last.fuse(*output.op.axis[:-1])
    last.parallel(row)
    if int(output.shape[-1]) % _LANES == 0:  # or LLVM is left to vectorise the copy
        last.vectorize(last.split(output.op.axis[-1], _LANES)[1])
    for stage in schedule.stages:
        name = stage.op.name
        if name in (_PADDED, _POWERS, _BY_LANE, _BY_ROW):
            stage.compute_at(last, row)
        elif isinstance(stage.op, te.ComputeOp) and not stage.same_as(last):
            stage.compute_inline()
        if name == _BY_LANE:
            stage.reorder(*stage.op.reduce_axis, stage.op.axis[-1])
        if name in (_POWERS, _BY_LANE) or (name == _PADDED and int(attributes["length"]) % _LANES == 0):
            stage.vectorize(stage.op.axis[-1])
    return schedule


def in_vectors(call: Any, arguments: List[Any]) -> Optional[Any]:
    """Returns what takes the place of a typed call, if it is a softmax or a mean of long rows in float32."""
    name = operator_name(call)
    if name not in ("nn.softmax", "mean") or call.checked_type.dtype != "float32":
        return None
    *rows, length = call.args[0].checked_type.concrete_shape or (1,)
    if name == "mean" and (call.attrs.exclude or not call.attrs.keepdims):
        return None
    axes = [int(axis) for axis in call.attrs.axis or ()] if name == "mean" else [call.attrs.axis]
    if not rows or length < _LANES or axes not in ([-1], [len(rows)]):
        return None
    operator = _MEAN if name == "mean" else _SOFTMAX
    return call_operator(operator, arguments, call.checked_type.concrete_shape, length=length)


def register() -> None:
    """Defines the operators in Relay."""
    register_operator(_SOFTMAX, _softmax, _schedule, relay.op.OpPattern.COMM_REDUCE)
    register_operator(_MEAN, _mean, _schedule, relay.op.OpPattern.COMM_REDUCE)
