"""The transforms of Winograd's 3x3 convolution, in NHWC. Between them comes a batched product, which is tuned."""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any, Callable, List, Sequence

from tvm import te

from tkd_agent.engines.common.dialect import HAS_RELAY, dtype_of, tir
from tkd_agent.graph.winograd import BY_PLACES, BY_PLANES, HALF_TRANSFORMED, TRANSFORMED, Grid

LANES = 16  # a cache line: all the planes that a transform touches may fall in one set

# By the side of an output tile, for the interpolation points 0, 1, -1, then 2 and -2, and infinity.
# Each matrix M is applied as M X M^T.
_OF_INPUT = {
    2: [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]],
    4: [
        [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
    ],
}  # fmt: skip
_OF_OUTPUT = {
    2: [[1, 1, 1, 0], [0, 1, -1, 1]],
    4: [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
}


def _transform(matrix: List[List[int]], source: Any) -> Any:
    """M X M^T over the first two axes, by rows and then by columns."""

    def product(index: Any, element: Callable[[int], Any]) -> Any:
        sums = [reduce(add, [element(n) * float(factor) for n, factor in enumerate(row) if factor]) for row in matrix]
        # The choice folds away when its loop is unrolled.
        return reduce(lambda other, n: tir.Select(index == n, sums[n], other), range(1, len(sums)), sums[0])

    size, (_, window, *others) = len(matrix), source.shape
    rows = te.compute((size, window, *others), lambda i, *at: product(i, lambda n: source(n, *at)), HALF_TRANSFORMED)
    return te.compute((size, size, *others), lambda i, j, *at: product(j, lambda n: rows(i, n, *at)), TRANSFORMED)


def transform_input(data: Any, grid: Grid) -> Any:
    """Takes an NHWC image to the planes of each place and channel."""
    (tile, batch, rows, columns, top, left, _), side, sizes = grid, grid.tile + 2, (grid.places, data.shape[3])

    def element(i: Any, j: Any, place: Any, c: Any) -> Any:
        h, w = place // columns % rows * tile + i - top, place % columns * tile + j - left
        inside = tir.all(place < batch * rows * columns, h >= 0, h < data.shape[1], w >= 0, w < data.shape[2])
        return tir.if_then_else(inside, data[place // (rows * columns) % batch, h, w, c].astype("float32"), 0.0)

    def transformed(*at: Any) -> Any:
        plane, place, c = grid.order(*at)
        return planes[plane // side, plane % side, place, c].astype(_dtype(data))

    planes = _transform(_OF_INPUT[tile], te.compute((side, side, *sizes), element, "windows"))
    return te.compute(grid.order(side**2, *sizes), transformed, BY_PLACES if grid.by_places else BY_PLANES)


def product_by_places(windows: Any, filters: Any) -> Any:
    """Multiplies [place, plane, input] by [plane, output, input]."""
    (places, planes, inputs), outputs = windows.shape, filters.shape[1]
    k = te.reduce_axis((0, inputs), "k")
    notes = {"layout_free_placeholders": [filters]} if HAS_RELAY else {}
    return te.compute(
        (places, planes, outputs),
        lambda i, b, j: te.sum(windows[i, b, k] * filters[b, j, k], k),
        "product",
        attrs=notes,
    )


def transform_output(products: Any, shape: Sequence[int], grid: Grid) -> Any:
    """Takes the planes of each place and channel to an NHWC image of that shape."""
    (tile, batch, rows, columns, *_), side = grid, grid.tile + 2

    def element(i: Any, j: Any, n: Any, y: Any, x: Any, c: Any) -> Any:
        return products[grid.order(i * side + j, (n * rows + y) * columns + x, c)].astype("float32")

    gathered = te.compute((side, side, batch, rows, columns, products.shape[2]), element, "gathered")
    tiles = _transform(_OF_OUTPUT[tile], gathered)

    def pixel(n: Any, h: Any, w: Any, c: Any) -> Any:
        return tiles[h % tile, w % tile, n, h // tile, w // tile, c].astype(_dtype(products))

    return te.compute(shape, pixel, "image")


def _dtype(tensor: Any) -> str:
    """A transform computes in float32, whatever it takes and gives."""
    return dtype_of(tensor(*[0] * len(tensor.shape)))
