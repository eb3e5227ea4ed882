"""A product whose reduction is split into parts. Each part has results of its own, and a second kernel adds them."""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any

from tvm import te, topi

from tkd_agent.graph.algorithms import Product


def product_in_parts(first: Any, second: Any, product: Product) -> Any:
    """The result's first axis counts the parts, each of which takes a run of the first operand's last axis."""
    length = int(first.shape[-1]) // product.parts
    k = te.reduce_axis((0, length), "k")
    if not product.geometry:

        def element(*at: Any) -> Any:
            part, *rows, column = at
            inner, batch = part * length + k, rows[: len(second.shape) - 2]
            other = second(*batch, column, inner) if product.transposed else second(*batch, inner, column)
            return te.sum(first(*rows, inner) * other, k)

        return te.compute(product.result, element, "parts")

    strides, (top, left, bottom, right), dilation = product.geometry
    if any(product.geometry.padding):
        first = topi.nn.pad(first, [0, top, left, 0], [0, bottom, right, 0], name="padded")
    ry, rx = (te.reduce_axis((0, extent), name) for extent, name in zip(second.shape, ("ry", "rx")))

    def pixel(part: Any, n: Any, y: Any, x: Any, f: Any) -> Any:
        place, channel = (n, y * strides[0] + ry * dilation[0], x * strides[1] + rx * dilation[1]), part * length + k
        return te.sum(first[(*place, channel)] * second[ry, rx, channel, f], [ry, rx, k])

    return te.compute(product.result, pixel, "parts")


def sum_of_parts(parts: Any) -> Any:
    """It is spelled as additions, and not as a reduction, so that whatever came after the product fuses with it."""
    count, *shape = map(int, parts.shape)
    return te.compute(shape, lambda *at: reduce(add, [parts(part, *at) for part in range(count)]), "whole")
