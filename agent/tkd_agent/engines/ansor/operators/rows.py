"""Softmax and means over the last axis, in vectors. Neither TVM's schedules nor Ansor's sketches vectorise a long row.

Each takes in the elementwise operators before it, such as an attention's mask, or the square in a variance.
"""

from __future__ import annotations

import math
from typing import Any, List, Optional

from tvm import relay, te

from tkd_agent.engines.ansor.graph.rewriting import call_operator, operator_name, register_operator
from tkd_agent.engines.common.operators import rows

_SOFTMAX, _MEAN = "tkd.softmax", "tkd.mean"
_ROWS_TOGETHER, _SHORT_ROW = 4, 512  # a short softmax mostly waits for its sums, so a few take each step together


def _softmax(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [rows.softmax(inputs[0])]


def _mean(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [rows.mean(inputs[0])]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    (output,) = outputs
    schedule = te.create_schedule(output.op)
    last = schedule[output]
    *_, height, width = map(int, output.shape)
    few = math.gcd(height, _ROWS_TOGETHER) if 1 < width <= _SHORT_ROW else 1
    row = last.fuse(*output.op.axis[:-2], last.split(output.op.axis[-2], few)[0])
    last.parallel(row)
    if width % rows.LANES == 0:  # or LLVM is left to vectorise the copy
        last.vectorize(last.split(output.op.axis[-1], rows.LANES)[1])
    for stage in schedule.stages:
        name = stage.op.name
        if name in (rows.PADDED, rows.POWERS, rows.BY_LANE, rows.BY_ROW):
            stage.compute_at(last, row)
        elif isinstance(stage.op, te.ComputeOp) and not stage.same_as(last):
            stage.compute_inline()
        if name == rows.BY_LANE:
            stage.reorder(*stage.op.reduce_axis, stage.op.axis[-1])
        if name in (rows.POWERS, rows.BY_LANE) or (name == rows.PADDED and int(attributes["length"]) % rows.LANES == 0):
            stage.vectorize(stage.op.axis[-1])
    return schedule


def in_vectors(call: Any, arguments: List[Any]) -> Optional[Any]:
    """Returns what takes the place of a typed call, if it is a softmax or a mean of long rows in float32."""
    name = operator_name(call)
    if name not in ("nn.softmax", "mean") or call.checked_type.dtype != "float32":
        return None
    *outer, length = call.args[0].checked_type.concrete_shape or (1,)
    if name == "mean" and (call.attrs.exclude or not call.attrs.keepdims):
        return None
    axes = [int(axis) for axis in call.attrs.axis or ()] if name == "mean" else [call.attrs.axis]
    if not outer or length < rows.LANES or axes not in ([-1], [len(outer)]):
        return None
    operator = _MEAN if name == "mean" else _SOFTMAX
    return call_operator(operator, arguments, call.checked_type.concrete_shape, length=length)


def register() -> None:
    """Defines the operators in Relay."""
    register_operator(_SOFTMAX, _softmax, _schedule, relay.op.OpPattern.COMM_REDUCE)
    register_operator(_MEAN, _mean, _schedule, relay.op.OpPattern.COMM_REDUCE)
