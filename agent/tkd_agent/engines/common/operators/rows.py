"""Softmax and means of long float32 rows. Each reduction goes by whole vectors first, and then over one vector."""

from __future__ import annotations

from typing import Any

from tvm import te

from tkd_agent.engines.common.dialect import tir

LANES = 16
PADDED, POWERS, BY_LANE, BY_ROW = "tkd_padded", "tkd_powers", "tkd_lanes", "tkd_row"  # the stages of one row


def _in_vectors(data: Any, filling: float) -> Any:
    *rows, length = data.shape

    def element(*at: Any) -> Any:
        column = at[-2] * LANES + at[-1]
        return tir.if_then_else(column < length, data(*at[:-2], column), tir.const(filling, "float32"))

    return te.compute((*rows, (length + LANES - 1) // LANES, LANES), element, PADDED)


def _reduced(combine: Any, source: Any) -> Any:
    *rows, vectors, _ = source.shape
    vector, lane = te.reduce_axis((0, vectors)), te.reduce_axis((0, LANES))
    lanes = te.compute((*rows, LANES), lambda *at: combine(source(*at[:-1], vector, at[-1]), vector), BY_LANE)
    return te.compute(rows, lambda *row: combine(lanes(*row, lane), lane), BY_ROW)


def softmax(data: Any) -> Any:
    """Returns the softmax of each row."""
    padded = _in_vectors(data, float("-inf"))
    largest = _reduced(te.max, padded)
    powers = te.compute(padded.shape, lambda *at: te.exp(padded(*at) - largest(*at[:-2])), POWERS)
    total = _reduced(te.sum, powers)

    def element(*at: Any) -> Any:
        return powers(*at[:-1], at[-1] // LANES, at[-1] % LANES) * (1 / total(*at[:-1]))

    return te.compute(data.shape, element)


def mean(data: Any) -> Any:
    """Returns the mean of each row, as a row of one."""
    total, length = _reduced(te.sum, _in_vectors(data, 0)), int(data.shape[-1])
    return te.compute((*data.shape[:-1], 1), lambda *at: total(*at[:-1]) / float(length))
