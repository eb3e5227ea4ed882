"""The fixed schedule of a function in which no thread needs another: elementwise operators, copies and pools.

A thread computes one vector of the result. In Winograd's transforms it computes a whole tile of such vectors, which
share most of their arithmetic.
"""

from __future__ import annotations

import itertools
import math
from typing import List

from tkd_agent.gpu.elements import IN_VECTORS, Elements
from tkd_agent.gpu.formula import Formula
from tkd_agent.gpu.source import Source, finish, write_results
from tkd_agent.gpu.values import Index
from tkd_agent.graph import winograd
from tkd_core.hardware.device import Device

_LANES = 4
_THREADS = 128
_MOST_VALUES = 64  # that a thread holds at once


def write_pointwise(formula: Formula, device: Device, most_threads: int) -> Source:
    """Raises Unwritable if the function has a long reduction."""
    code, shape = Elements(formula), formula[-1].shape
    tile = _tile(formula, device)
    counts = [math.ceil(extent / size) for extent, size in zip(shape, tile)]
    total = math.prod(counts)
    threads = min(_THREADS, most_threads, total)
    blocks = math.ceil(total / threads)
    number = code.builtin("get_group_id(0)", blocks).times(threads).plus(code.builtin("get_local_id(0)", threads))
    if number.high >= total:
        code.top.lines.append(f"if ({code.scalar(number).text} >= {total}) return;")
        number = code.ranged(code.scalar(number), 0, total - 1)
    corner = list(map(Index.times, code.unravel(number, counts), tile))
    code.lanes = tile[-1] if tile else 1
    places = [tuple(map(Index.plus, corner, offsets)) for offsets in itertools.product(*map(range, tile))]
    for first in range(0, len(places), code.lanes):
        write_results(code, code.top, places[first : first + code.lanes], code.true)
    return finish(code, blocks, threads)._replace(is_pointwise=not any(tensor.reduction for tensor in formula))


def _tile(formula: Formula, device: Device) -> List[int]:
    """A vector is narrowed until the device has a thread for each of its lanes."""
    result, named = formula[-1], {tensor.name: tensor for tensor in formula}
    tile, held = [1] * len(result.shape), 1
    if transformed := named.get(winograd.TRANSFORMED):
        held = named[winograd.HALF_TRANSFORMED].shape[1] ** 2
        if result.name == winograd.BY_PLANES:
            tile[0] = result.shape[0]
        else:
            tile[1:3] = transformed.shape[:2]
    if tile and result.dtype in IN_VECTORS:
        lanes, spare = _LANES, math.prod(result.shape) // math.prod(tile) // (device.multiprocessors * _THREADS)
        while lanes > 1 and (result.shape[-1] % lanes or lanes * held > _MOST_VALUES or lanes > spare):
            lanes //= 2
        tile[-1] = lanes
    return tile
