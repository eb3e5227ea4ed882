"""Fits one task's tiling to another task, whose shape, layout and device may all differ.

What carries over is an outline: the sizes of each level, for the side of the product that lies along the result's
memory and for the other side. In NCHW the first is the pixels, and in NHWC it is the channels.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Dict, Hashable, Iterator, List, NamedTuple, Optional, Tuple

from tkd_agent.search.spaces.gpu.tilings import (
    INNER,
    THREADS,
    UNROLLS,
    VECTORS,
    VIRTUAL,
    Tiling,
    Tilings,
    axes_of,
    product_position,
    window_axes,
)
from tkd_agent.search.spaces.nests import Factors, apart, divisors
from tkd_core.ir.computation import Computation, Operation

_LEVELS = VIRTUAL, THREADS, INNER
_NEAREST = 3  # ways to give one level its size
_HALVINGS = 12  # of an outline that is too large for the task or the device


class Side(NamedTuple):
    """The sizes of one side's levels, each multiplied over its axes."""

    virtual: int
    threads: int
    inner: int


class Outline(NamedTuple):
    """A tiling, with its axes forgotten."""

    along: Side
    across: Side
    chunk: int
    unroll: int = UNROLLS[-1]
    vector: int = VECTORS[-1]
    staged: bool = True


# The usual tiles of a matrix product, from 64 sums a thread down to 1, for a task that has no source schedule.
PLAIN = [
    Outline(Side(2, 16, 4), Side(2, 8, 4), 8),
    Outline(Side(1, 16, 4), Side(1, 8, 8), 16),
    Outline(Side(1, 16, 4), Side(1, 8, 4), 16),
    Outline(Side(1, 8, 4), Side(1, 16, 2), 32),
    Outline(Side(1, 16, 2), Side(1, 4, 2), 32),
    Outline(Side(1, 64, 2), Side(1, 1, 1), 32),
    Outline(Side(1, 32, 1), Side(1, 2, 1), 32),
]


@lru_cache(maxsize=1024)
def sides_of(main: Operation) -> Tuple[List[int], List[int]]:
    """The first side has the axes that move the same operands as the last axis. A batch of products is on neither."""
    roles = {
        axis: tuple(axis in axes_of(read) for read in main.reads)
        for axis, extent in enumerate(main.spatial)
        if extent > 1
    }
    along = [axis for axis in roles if roles[axis] == roles[max(roles)]]
    others = [axis for axis in roles if axis not in along]
    return along, [axis for axis in others if not all(roles[axis])] or others


def kernel_class(computation: Computation) -> Optional[Hashable]:
    """Tasks of one class start from each other's tilings. Depthwise convolutions, which reuse little, are a class."""
    position = product_position(computation)
    if position is None:
        return None
    main = computation[position]
    has_columns = set(axes_of(main.reads[1])) - set(axes_of(main.reads[0]))
    return "depthwise" if _window(main) > 1 and not has_columns else "dense"


def sizes_of(computation: Computation) -> List[int]:
    """Tasks are near each other if these are: the two sides, the reduction, and its window."""
    main = computation[product_position(computation) or 0]
    sides = [math.prod(main.spatial[axis] for axis in side) for side in sides_of(main)]
    return [*sides, math.prod(main.reduction), _window(main)]


def _window(main: Operation) -> int:
    return math.prod((main.spatial + main.reduction)[axis] for axis in window_axes(main))


def outline_of(tiling: Tiling, main: Operation) -> Outline:
    along, across = (
        Side(*(math.prod(tiling.factors[axis][level] for axis in side) for level in _LEVELS)) for side in sides_of(main)
    )
    chunk = math.prod(factors[-1] for factors in tiling.factors[len(main.spatial) :])
    return Outline(along, across, chunk, tiling.unroll, tiling.vector, tiling.staged)


def fitted(space: Tilings, outline: Outline) -> Iterator[Tiling]:
    """Yields the tilings that are most like an outline, and then those of ever smaller ones. Some may not fit."""
    along, across = sides_of(space.main)
    for _ in range(_HALVINGS):
        firsts, seconds = (
            _side_factors(tuple(space.extents[axis] for axis in axes), side)
            for axes, side in ((along, outline.along), (across, outline.across))
        )
        chunks = _nearest(space.main.reduction, outline.chunk)[:2]
        ways = sorted(itertools.product(firsts, seconds), key=lambda way: _distance(outline, way[0][0], way[1][0]))
        for ((_, first), (_, second)), chunk in itertools.product(ways[: _NEAREST**2], chunks):
            given: Dict[int, Factors] = dict(zip(along + across, first + second))
            spatial = (given.get(axis, (extent, 1, 1, 1)) for axis, extent in enumerate(space.main.spatial))
            steps = ((extent // part, part) for extent, part in zip(space.main.reduction, chunk))
            yield Tiling((*spatial, *steps), outline.unroll, outline.vector, outline.staged)
        outline = _halved(outline, space.device.warp)


def _distance(wanted: Outline, along: Side, across: Side) -> float:
    """A side that is too short for its threads, or its sums, may leave them to the other."""
    by_level = sum(map(apart, along + across, wanted.along + wanted.across))
    threads = apart(along.threads * across.threads, wanted.along.threads * wanted.across.threads)
    return by_level + 2 * threads + apart(_sums(along, across), _sums(wanted.along, wanted.across))


def _sums(along: Side, across: Side) -> int:
    return along.virtual * along.inner * across.virtual * across.inner


def _halved(outline: Outline, warp: int) -> Outline:
    """Halves whichever is largest for its kind: a block's threads, a thread's sums, or the chunk."""
    along, across = outline.along, outline.across
    threads, sums, chunk = along.threads * across.threads / (4 * warp), _sums(along, across) / 8, outline.chunk / 16
    if chunk >= max(threads, sums):
        return outline._replace(chunk=max(outline.chunk // 2, 1))
    sizes = [*along, *across]
    largest = max((1, 4) if threads >= sums else (0, 2, 3, 5), key=sizes.__getitem__)
    sizes[largest] = max(sizes[largest] // 2, 1)
    return outline._replace(along=Side(*sizes[:3]), across=Side(*sizes[3:]))


@lru_cache(maxsize=4096)
def _nearest(extents: Tuple[int, ...], size: int) -> List[Factors]:
    """Lists a divisor for each extent, so that their product is near `size`. Later axes, which lie closer, go first."""
    ways = list(itertools.product(*map(divisors, extents)))
    ways.sort(key=lambda way: (round(apart(math.prod(way), size), 6), [-factor for factor in way[::-1]]))
    return ways[:_NEAREST]


@lru_cache(maxsize=4096)
def _side_factors(extents: Tuple[int, ...], side: Side) -> List[Tuple[Side, Tuple[Factors, ...]]]:
    """Lists some ways to split one side's axes, each with the sizes that it comes to."""

    def left(extents: Tuple[int, ...], taken: Factors) -> Tuple[int, ...]:
        return tuple(extent // part for extent, part in zip(extents, taken))

    ways: List[Tuple[Side, Tuple[Factors, ...]]] = []
    for inner in _nearest(extents, side.inner):
        for threads in _nearest(outer := left(extents, inner), side.threads):
            virtual = _nearest(rest := left(outer, threads), side.virtual)[0]
            sizes = Side(*map(math.prod, (virtual, threads, inner)))
            ways.append((sizes, tuple(zip(left(rest, virtual), virtual, threads, inner))))
    return ways
