"""Winograd's 3x3 convolution as three operators: two transforms with fixed schedules, around a tuned product.

Relay makes it one task, and then every trial spends seconds on lowering the unrolled transforms, which Ansor
cannot vectorise anyway.
"""

from __future__ import annotations

import math
from typing import Any, List

from tvm import relay, te, topi

from tkd_agent.engines.ansor.graph.rewriting import call_operator, register_operator
from tkd_agent.engines.common.winograd import LANES, Grid, transform_input, transform_output

_INPUT, _OUTPUT = "tkd.winograd_input", "tkd.winograd_output"


def convolve(call: Any, planes: Any, tile: int) -> Any:
    """In the place of a typed NHWC convolution, whose filters are now `planes`."""
    shape, (count, _, inputs) = call.checked_type.concrete_shape, planes.type_annotation.concrete_shape
    top, left, _, _ = topi.nn.get_pad_tuple(topi.utils.get_const_tuple(call.attrs.padding), (3, 3))
    grid = Grid.over(shape, tile, top, left)
    windows = call_operator(_INPUT, call.args[0], (count, grid.places, inputs), **grid._asdict())
    return call_operator(_OUTPUT, relay.nn.batch_matmul(windows, planes), shape, **grid._asdict())


def _grid(attributes: Any) -> Grid:
    return Grid(*(int(attributes[name]) for name in Grid._fields))


def _compute_input(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [transform_input(inputs[0], _grid(attributes))]


def _compute_output(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [transform_output(inputs[0], out_type.shape, _grid(attributes))]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    """One tile and one vector of channels at a time, with whatever Relay fused after the transform."""
    (output,), tile = outputs, int(attributes["tile"])
    schedule = te.create_schedule(output.op)
    last = schedule[output]
    if output.op.name == "planes":
        plane, place, c = last.op.axis
        (i, j), places = last.split(plane, tile + 2), [place]
        last.unroll(i)
        last.unroll(j)
    else:
        n, h, w, c = last.op.axis
        y, x, i, j = last.tile(h, w, tile, tile)
        places = [n, y, x]
    vectors, lanes = last.split(c, math.gcd(int(output.shape[-1]), LANES))
    last.reorder(*places, vectors, i, j, lanes)
    last.parallel(last.fuse(*places))
    last.vectorize(lanes)
    staged = ("windows", "rows") if output.op.name == "planes" else ("rows", "columns")
    for stage in schedule.stages:
        if stage.same_as(last) or not isinstance(stage.op, te.ComputeOp):
            continue
        if stage.op.name in staged:
            stage.compute_at(last, vectors)
            stage.vectorize(stage.op.axis[-1])
            if stage.op.name != "windows":
                stage.unroll(stage.op.axis[stage.op.name == "columns"])
        else:
            stage.compute_inline()
    return schedule


def register() -> None:
    register_operator(_INPUT, _compute_input, _schedule, relay.op.OpPattern.OPAQUE)
    register_operator(_OUTPUT, _compute_output, _schedule, relay.op.OpPattern.OUT_ELEMWISE_FUSABLE)
