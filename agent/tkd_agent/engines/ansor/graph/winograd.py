"""Winograd's 3x3 convolution as three operators: two transforms with fixed schedules, around a tuned product.

Relay makes it one task, and then every trial spends seconds on lowering the unrolled transforms, which Ansor
cannot vectorise anyway.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add
from typing import Any, Callable, List

import numpy as np
from tvm import relay, te, tir, topi

from tkd_agent.engines.ansor.graph.rewriting import call_operator, register_operator

_LANES = 16  # a cache line: all the planes that a transform touches may fall in one set
_INPUT, _OUTPUT = "tkd.winograd_input", "tkd.winograd_output"

# By the side of an output tile, for the interpolation points 0, 1, -1, then 2 and -2, and infinity.
# Each matrix M is applied as M X M^T.
_OF_INPUT = {
    2: [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]],
    4: [
        [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
    ],
}  # fmt: skip
_OF_FILTER = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
_OF_OUTPUT = {
    2: [[1, 1, 1, 0], [0, 1, -1, 1]],
    4: [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
}
TILES = tuple(_OF_INPUT)


def transform_filters(filters: np.ndarray, tile: int) -> np.ndarray:
    """From HWIO to [plane, output, input]."""
    both_ways = np.kron(_OF_FILTER[tile], _OF_FILTER[tile]).astype("float32")
    return (both_ways @ filters.transpose(0, 1, 3, 2).reshape(9, -1)).reshape(-1, filters.shape[3], filters.shape[2])


def _padded(places: int) -> int:
    """The product's rows. A few idle ones cost less than a count, such as 49, that no good register tile divides."""
    return places if places < 7 else min(-(-places // tile) * tile for tile in (4, 5, 6))


def convolve(call: Any, planes: Any, tile: int) -> Any:
    """In the place of a typed NHWC convolution, whose filters are now `planes`."""
    batch, height, width, outputs = call.checked_type.concrete_shape
    count, _, inputs = planes.type_annotation.concrete_shape
    rows, columns = -(-height // tile), -(-width // tile)
    top, left, _, _ = topi.nn.get_pad_tuple(topi.utils.get_const_tuple(call.attrs.padding), (3, 3))
    grid = {"tile": tile, "batch": batch, "rows": rows, "columns": columns}
    windows = call_operator(
        _INPUT, call.args[0], (count, _padded(batch * rows * columns), inputs), top=top, left=left, **grid
    )
    return call_operator(_OUTPUT, relay.nn.batch_matmul(windows, planes), (batch, height, width, outputs), **grid)


def _transform(matrix: List[List[int]], source: Any) -> Any:
    """M X M^T over the first two axes, by rows and then by columns."""

    def product(index: Any, element: Callable[[int], Any]) -> Any:
        sums = [reduce(add, [element(n) * float(factor) for n, factor in enumerate(row) if factor]) for row in matrix]
        # The choice folds away when its loop is unrolled.
        return reduce(lambda other, n: tir.Select(index == n, sums[n], other), range(1, len(sums)), sums[0])

    size, (_, window, *others) = len(matrix), source.shape
    rows = te.compute((size, window, *others), lambda i, *at: product(i, lambda n: source(n, *at)), "rows")
    return te.compute((size, size, *others), lambda i, j, *at: product(j, lambda n: rows(i, n, *at)), "columns")


def _grid(attributes: Any) -> List[int]:
    return [int(attributes[name]) for name in ("tile", "batch", "rows", "columns")]


def _compute_input(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    (data,), (tile, batch, rows, columns) = inputs, _grid(attributes)
    side = tile + 2

    def element(i: Any, j: Any, place: Any, c: Any) -> Any:
        h, w = place // columns % rows * tile + i - attributes["top"], place % columns * tile + j - attributes["left"]
        inside = tir.all(h >= 0, h < data.shape[1], w >= 0, w < data.shape[2])
        return tir.if_then_else(inside, data[place // (rows * columns) % batch, h, w, c], 0.0)

    planes = _transform(_OF_INPUT[tile], te.compute((side, side, *out_type.shape[1:]), element, "windows"))
    return [te.compute(out_type.shape, lambda plane, place, c: planes[plane // side, plane % side, place, c], "planes")]


def _compute_output(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    (products,), (tile, batch, rows, columns) = inputs, _grid(attributes)
    side = tile + 2

    def element(i: Any, j: Any, n: Any, y: Any, x: Any, c: Any) -> Any:
        return products[i * side + j, (n * rows + y) * columns + x, c]

    tiles = _transform(_OF_OUTPUT[tile], te.compute((side, side, batch, rows, columns, products.shape[2]), element))
    return [te.compute(out_type.shape, lambda n, h, w, c: tiles[h % tile, w % tile, n, h // tile, w // tile, c])]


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
    vectors, lanes = last.split(c, math.gcd(int(output.shape[-1]), _LANES))
    last.reorder(*places, vectors, i, j, lanes)
    last.parallel(last.fuse(*places))
    last.vectorize(lanes)
    kept = ("windows", "rows") if output.op.name == "planes" else ("rows", "columns")
    for stage in schedule.stages:
        if stage.same_as(last) or not isinstance(stage.op, te.ComputeOp):
            continue
        if stage.op.name in kept:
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
