"""Winograd's 3x3 convolution as three operators: two transforms with fixed schedules, around a tuned product.

Relay makes it one task, and then every trial spends seconds on lowering the unrolled transforms, which Ansor
cannot vectorise anyway.
"""

from __future__ import annotations

import math
from typing import Any, List, Sequence

from tvm import relay, te
from tvm.relay.op.strategy import generic

from tkd_agent.engines.ansor.graph.rewriting import call_operator, register_operator
from tkd_agent.engines.common.operators import winograd
from tkd_agent.graph.winograd import BY_PLACES, BY_PLANES, HALF_TRANSFORMED, TRANSFORMED, Grid

_INPUT, _OUTPUT = "tkd.winograd_input", "tkd.winograd_output"
_PRODUCT = "winograd_product"  # which is a task, as nothing is whose name begins with "tkd."


def transform_input(image: Any, grid: Grid, shape: Sequence[int]) -> Any:
    """Calls the operator that cuts an image into transformed tiles."""
    return call_operator(_INPUT, [image], shape, **grid._asdict())


def transform_output(products: Any, grid: Grid, shape: Sequence[int]) -> Any:
    """Calls the operator that makes an image from the tiles' products."""
    return call_operator(_OUTPUT, [products], shape, **grid._asdict())


def product_by_places(windows: Any, filters: Any, shape: Sequence[int]) -> Any:
    """Calls the batch of products whose rows are outermost."""
    return call_operator(_PRODUCT, [windows, filters], shape)


def _compute_product(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [winograd.product_by_places(*inputs)]


def _grid(attributes: Any) -> Grid:
    return Grid._make(int(attributes[name]) for name in Grid._fields)


def _compute_input(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [winograd.transform_input(inputs[0], _grid(attributes))]


def _compute_output(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [winograd.transform_output(inputs[0], out_type.shape, _grid(attributes))]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    """One tile and one vector of channels at a time, with whatever Relay fused after the transform."""
    (output,), tile = outputs, int(attributes["tile"])
    schedule = te.create_schedule(output.op)
    last = schedule[output]
    of_input = output.op.name in (BY_PLANES, BY_PLACES)
    if of_input:
        plane, place, c = _grid(attributes).order(*last.op.axis)
        (i, j), places = last.split(plane, tile + 2), [place]
        last.unroll(i)
        last.unroll(j)
    else:
        n, h, w, c = last.op.axis
        y, x, i, j = last.tile(h, w, tile, tile)
        places = [n, y, x]
    vectors, lanes = last.split(c, math.gcd(int(output.shape[-1]), winograd.LANES))
    last.reorder(*places, vectors, i, j, lanes)
    last.parallel(last.fuse(*places))
    last.vectorize(lanes)
    staged = ("windows", HALF_TRANSFORMED) if of_input else (HALF_TRANSFORMED, TRANSFORMED)
    for stage in schedule.stages:
        if stage.same_as(last) or not isinstance(stage.op, te.ComputeOp):
            continue
        if stage.op.name in staged:
            stage.compute_at(last, vectors)
            stage.vectorize(stage.op.axis[-1])
            if stage.op.name != "windows":
                stage.unroll(stage.op.axis[1 if stage.op.name == TRANSFORMED else 0])
        else:
            stage.compute_inline()
    return schedule


def register() -> None:
    """Defines the three operators in Relay."""
    register_operator(_PRODUCT, _compute_product, generic.naive_schedule, relay.op.OpPattern.OUT_ELEMWISE_FUSABLE, 2)
    register_operator(_INPUT, _compute_input, _schedule, relay.op.OpPattern.OPAQUE)
    register_operator(_OUTPUT, _compute_output, _schedule, relay.op.OpPattern.OUT_ELEMWISE_FUSABLE)
