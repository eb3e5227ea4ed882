"""Fetches a kernel's next weights while it computes with the last ones.

Packed weights lie in the order in which they are read, and the next layer's lie behind them. A kernel goes over one
panel of them for each of several rows. Left alone, it waits for memory during the first row and leaves memory idle
during the others. So each step of those rows asks for a little of the next panel.
"""

from __future__ import annotations

import math
from typing import Any, List, NamedTuple, Optional, Sequence

import numpy as np

from tkd_agent.copies.pattern import digits_of
from tkd_agent.engines.common.dialect import dtype_of, map_nodes, prefetch, substitute, tir
from tkd_agent.engines.common.expressions import Unknown, evaluate
from tkd_agent.engines.common.loops.accesses import Access, Accesses
from tkd_agent.graph.executable import Argument

_LINE, _BURST = 64, 256  # bytes, and the most that are asked for at once
_NEAREST = 4 << 10  # bytes ahead, which is about what is read while one line comes from memory
_LEAST_WEIGHTS = 8 << 10  # bytes
_SHARE_OF_CACHE = 1 / 3  # for the panel in use, and as much again for the next


class _Level(NamedTuple):
    """One of the loops around a load, or one of several that were fused."""

    loop: int
    extent: int
    stride: int  # through the weights


class _Panel(NamedTuple):
    """The weights that one level goes over again and again."""

    loop: int
    turns: int  # of that loop, which may have further levels outside
    elements: int
    points: int  # multiplications that are done with them


def with_prefetch(function: Any, kernel: Accesses, arguments: Sequence[Argument], cache_bytes: int) -> Any:
    """Returns the function as it is, unless it reads large weights at one place and in the order in which they lie."""
    sizes = [each.size if each.constant else 0 for each in arguments]
    if max(sizes, default=0) < _LEAST_WEIGHTS:
        return function
    tensor = sizes.index(max(sizes))
    loads, (_, element_bytes) = [each for each in kernel.accesses if each.tensor == tensor], kernel.tensors[tensor]
    levels = _levels(loads[0]) if len(loads) == 1 else None
    if not levels:
        return function
    return _inserted(function, loads[0], _panel(levels, _SHARE_OF_CACHE * cache_bytes / element_bytes), element_bytes)


def _levels(load: Access) -> Optional[List[_Level]]:
    """Returns them innermost first, if they go through the weights in order."""
    levels, run = [], 1
    for number, loop in reversed(list(enumerate(load.loops))):
        places = [(each.variable, np.arange(each.extent if each is loop else 1)) for each in load.loops]
        try:
            digits = digits_of(np.broadcast_to(evaluate(load.index, places), loop.extent))
        except Unknown:
            return None
        if digits is None:
            return None
        for extent, stride in digits:
            if stride not in (0, run):
                return None
            run *= extent if stride else 1
            levels.append(_Level(number, extent, stride))
    return levels


def _panel(levels: List[_Level], most_elements: float) -> _Panel:
    """Takes the largest panel that fits. A kernel that uses each weight once has only its innermost level."""
    panels: List[_Panel] = []
    elements = points = 1
    for number, level in enumerate(levels):
        elements, points = elements * (level.extent if level.stride else 1), points * level.extent
        turns = math.prod(each.extent for each in levels[: number + 1] if each.loop == level.loop)
        if not panels or (not level.stride and elements <= most_elements):
            panels.append(_Panel(level.loop, turns, elements, points))
    return panels[-1]


def _inserted(function: Any, load: Access, panel: _Panel, element_bytes: int) -> Any:
    loops = load.loops
    inside = [math.prod(loop.extent for loop in loops[number + 1 :]) for number in range(len(loops))]
    advances = [points * panel.elements / panel.points for points in inside]  # in elements, for a turn of each loop
    place = next(number for number, advance in enumerate(advances) if advance * element_bytes <= _BURST)
    if place == len(loops) - 1:  # which is the vector
        return function

    zeros = {loop.variable: tir.const(0, dtype_of(loop.variable)) for loop in loops[min(place, panel.loop) + 1 :]}
    ahead = substitute(load.index, zeros) // panel.elements * panel.elements
    ahead += max(panel.elements, _NEAREST // element_bytes)
    for number in range(panel.loop, place + 1):
        variable = loops[number].variable
        ahead += (variable % panel.turns if number == panel.loop else variable) * math.ceil(advances[number])
    steps = range(0, math.ceil(advances[place]), _LINE // element_bytes)
    asking = [prefetch(load.buffer, ahead + step) for step in steps]

    def insert(loop: Any) -> Any:
        if not loop.loop_var.same_as(loops[place].variable):
            return loop
        body = tir.stmt_seq(*asking, loop.body)
        return tir.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, annotations=loop.annotations)

    return function.with_body(map_nodes(function.body, tir.For, insert))
