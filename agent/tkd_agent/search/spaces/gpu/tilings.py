"""The tilings of one convolution or matrix product on a GPU.

A block of threads computes a tile of the result. It goes through the reduction a chunk at a time, and copies what a
chunk needs of each operand into shared memory. Each thread keeps its share of the tile's sums in registers.

`fits` says what the device can launch with no spill. `is_promising` narrows that to where the public records of three
GPUs have their fastest programs, and docs/gpus.md has the evidence.
"""

from __future__ import annotations

import itertools
import math
from functools import cached_property
from typing import Dict, Hashable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.graph.algorithms import outputs_to_fill
from tkd_agent.search.spaces.nests import Factors, divisors, reducing_nest
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation, Operation, Read

BLOCKS, VIRTUAL, THREADS, INNER = range(4)  # the levels of a spatial axis, outermost first
STEPS, CHUNK = range(2)  # and those of a reduction
UNROLLS, VECTORS = (0, 64, 1024), (1, 4)
HALF_RUN = 256  # products that are summed in half precision, before that sum is added to one in float32

_DTYPES = "float32", "float16", "int32"
_FEWEST_REGISTERS, _THREAD_REGISTERS = 40, 255
_SPARE_REGISTERS = 24  # for addresses, and for a copy that is on its way
_REGISTER_GRAIN, _SCHEDULERS = 8, 4  # a thread's registers, and a block's warps, are rounded up to these
_MOST_VIRTUAL = 16
_LOADS_A_REGISTER, _PARTLY_UNROLLED = 1.5, 8
_MOST_SUMS, _LONGEST_CHUNK, _MOST_PRODUCTS = 192, 256, 4096  # of a thread, between two barriers
_FULL_WARPS = 0.6  # the least share of a block's lanes that have a thread
_LARGEST_MOVE = 8  # of a factor from one level to another, besides the whole of it


class Tiling(NamedTuple):
    """The choices that make one program."""

    factors: Tuple[Factors, ...]
    unroll: int  # statements; a thread's own tile is unrolled whatever this is
    vector: int  # the most elements that a thread copies to shared memory at once
    staged: bool = True  # or threads read their operands through the cache


def product_position(computation: Computation) -> Optional[int]:
    """Returns the position of the nest to tile, if the task is a product of two operands with an elementwise tail."""
    position = reducing_nest(computation)
    if position is None:
        return None
    main = computation[position]
    return position if len(main.reads) == 2 and main.dtype in _DTYPES else None


def axes_of(read: Read) -> List[int]:
    """Lists the axes along which a read moves."""
    return [axis for terms in read.indices for axis, _ in terms]


def spans_of(read: Read, tile: Sequence[int]) -> List[int]:
    """Says how far a tile, which has an extent for each axis, reaches in each dimension of an operand."""
    return [1 + sum([int(stride) * (tile[axis] - 1) for axis, stride in terms]) for terms in read.indices]


def window_axes(main: Operation) -> List[int]:
    """A window's axis shares a dimension of the image with an axis that the filters lack."""
    image, filters = main.reads
    sliding = [terms for terms in image.indices if len(terms) > 1 and terms[0][0] not in axes_of(filters)]
    return [axis for terms in sliding for axis, _ in terms[1:] if axis >= len(main.spatial)]


class Tilings:
    """All the tilings that one task can have on one GPU, and the moves between them."""

    def __init__(self, computation: Computation, device: Device) -> None:
        position = product_position(computation)
        assert position is not None, "the task has no tilings"
        self.computation, self.device, self.position = computation, device, position
        self.main: Operation = computation[position]
        self.rank, self.extents = len(self.main.spatial), self.main.spatial + self.main.reduction
        self.element_bytes = np.dtype(self.main.dtype).itemsize
        # A chunk's loops. Windows overlap, and with theirs innermost an element is not kept for long to be used again.
        self.windows = window_axes(self.main)
        self.chunk_order = sorted(range(self.rank, len(self.extents)), key=self.windows.__contains__)
        self._outputs = math.prod(self.main.spatial)
        self._moving = [sorted({axis for axis in axes_of(read) if axis < self.rank}) for read in self.main.reads]

    def level(self, tiling: Tiling, level: int) -> int:
        """Multiplies one level's factors over the spatial axes, which counts the blocks or a block's threads."""
        return math.prod([factors[level] for factors in tiling.factors[: self.rank]])

    def chunk(self, tiling: Tiling) -> Factors:
        return tuple([factors[CHUNK] for factors in tiling.factors[self.rank :]])

    def thread_tile(self, tiling: Tiling) -> Factors:
        """A thread's virtual threads are copies of its inner tile, spread evenly over the block's."""
        return tuple([factors[VIRTUAL] * factors[INNER] for factors in tiling.factors[: self.rank]])

    def block_tile(self, tiling: Tiling) -> Factors:
        """Returns what a block covers of each axis between two barriers."""
        return tuple([extent // factors[0] for extent, factors in zip(self.extents, tiling.factors)])

    def is_staged(self, tiling: Tiling, read: Read) -> bool:
        """An operand needs no shared memory if each thread has elements of its own, beside those of its neighbour."""
        threaded = {axis for axis in range(self.rank) if tiling.factors[axis][THREADS] > 1}
        tile = self.block_tile(tiling)
        has_windows = any(sum([tile[axis] > 1 for axis, _ in terms]) > 1 for terms in read.indices)
        is_private = threaded <= set(axes_of(read)) and not has_windows
        return tiling.staged and not (is_private and read.indices[-1] == ((self.rank - 1, 1),))

    def copy_lanes(self, tiling: Tiling, read: Read) -> int:
        """A vector lies in one row of the operand, and is aligned there."""
        tile, terms = self.block_tile(tiling), read.indices[-1]
        starts = [int(stride) * tile[axis] for axis, stride in terms if tile[axis] < self.extents[axis]]
        lanes = tiling.vector
        for size in (spans_of(read, tile)[-1], read.shape[-1], *starts):
            lanes = math.gcd(lanes, size)
        return lanes

    def pairs(self, tiling: Tiling) -> bool:
        """Half precision runs at twice the rate where two neighbouring results are computed together."""
        return self.element_bytes == 2 and tiling.factors[self.rank - 1][INNER] % 2 == 0

    def shared_bytes(self, tiling: Tiling) -> int:
        tile, reads = self.block_tile(tiling), self.main.reads
        return self.element_bytes * sum([math.prod(spans_of(r, tile)) for r in reads if self.is_staged(tiling, r)])

    def registers(self, tiling: Tiling) -> int:
        """Estimates the least that a thread can do with: its sums, and the operands on its tile's shorter side."""
        tile = self.thread_tile(tiling)
        sums = math.prod(tile)
        if self.pairs(tiling):
            sums = sums // 2 + (sums if math.prod(self.main.reduction) > HALF_RUN else 0)
        return max(sums + min(self._loads(tile)) + _SPARE_REGISTERS, _FEWEST_REGISTERS)

    def reuse(self, tiling: Tiling) -> float:
        """Counts a thread's multiply-adds for each element that it loads."""
        tile = self.thread_tile(tiling)
        return math.prod(tile) / sum(self._loads(tile))

    def _loads(self, tile: Factors) -> List[int]:
        return [math.prod([tile[axis] for axis in axes]) for axes in self._moving]

    def register_limit(self, tiling: Tiling) -> int:
        """Returns the most registers that a thread of so large a block can have."""
        threads = self.level(tiling, THREADS)
        lanes = threads + -threads % (_SCHEDULERS * self.device.warp)
        return min(self.device.block_registers // lanes // _REGISTER_GRAIN * _REGISTER_GRAIN, _THREAD_REGISTERS)

    def fits(self, tiling: Tiling) -> bool:
        """Says whether the device can launch it, with a thread's sums in registers."""
        if self.level(tiling, THREADS) > self.device.max_threads or self.level(tiling, VIRTUAL) > _MOST_VIRTUAL:
            return False
        has_registers = self.registers(tiling) <= self.register_limit(tiling)
        return has_registers and self.shared_bytes(tiling) <= self.device.shared_bytes

    def is_promising(self, tiling: Tiling) -> bool:
        """It has full warps, a block for each multiprocessor, and a body that the instruction cache can hold."""
        device, threads = self.device, self.level(tiling, THREADS)
        sums, chunk = math.prod(self.thread_tile(tiling)), math.prod(self.chunk(tiling))
        is_full = threads >= _FULL_WARPS * (threads + -threads % device.warp) and threads >= device.warp * 3 // 4
        is_spread = self.level(tiling, BLOCKS) >= min(device.multiprocessors, self._outputs // (8 * device.warp))
        is_paired = self.element_bytes != 2 or self.main.spatial[-1] % 2 == 1 or self.pairs(tiling)
        is_small = sums <= _MOST_SUMS and chunk <= _LONGEST_CHUNK and sums * chunk <= _MOST_PRODUCTS
        return is_full and is_spread and is_paired and is_small and chunk >= min(2, math.prod(self.main.reduction))

    @cached_property
    def fill(self) -> float:
        """A good tiling keeps about this share of the multiply-add units busy. Each needs a few products for a load."""
        first, second = map(set, self._moving)
        rows, columns = (math.prod(self.extents[axis] for axis in own) for own in (first - second, second - first))
        reuse = 1 / (1 / min(rows, 8) + 1 / min(columns, 8))
        return min(1, self._outputs / outputs_to_fill(self.device)) * reuse / (reuse + 2) * 4 / self.element_bytes

    def unroll_limit(self, tiling: Tiling) -> int:
        """Sums stay in registers only if their tile is unrolled."""
        return max(tiling.unroll, math.prod(self.thread_tile(tiling)))

    def unrolled_body(self, tiling: Tiling) -> int:
        """Counts the multiply-adds in the loops that the limit lets be unrolled whole, from the inside out."""
        body, limit = math.prod(self.thread_tile(tiling)), self.unroll_limit(tiling)
        for axis in reversed(self.chunk_order):
            if body * tiling.factors[axis][CHUNK] > limit:
                break
            body *= tiling.factors[axis][CHUNK]
        return body

    def unrolling(self, tiling: Tiling) -> Factors:
        """Says how many times each of the chunk's loops is unrolled in TKD's kernel.

        A compiler moves an unrolled body's loads to its start, and spills them if they are too many. So the body has
        little more of them than there are free registers. A loop beyond the limit is still unrolled a few times.
        """
        tile = [*self.thread_tile(tiling), *[1] * len(self.chunk_order)]
        free = (self.register_limit(tiling) - self.registers(tiling)) * _LOADS_A_REGISTER * 4 / self.element_bytes
        longest = self.unrolled_body(tiling)

        def can_unroll(axis: int, times: int) -> bool:
            body = [times if each == axis else extent for each, extent in enumerate(tile)]
            is_short = math.prod(body) <= longest or times <= _PARTLY_UNROLLED
            return times == 1 or (is_short and sum([_elements(read, body) for read in self.main.reads]) <= free)

        for axis in reversed(self.chunk_order):
            extent = tiling.factors[axis][CHUNK]
            tile[axis] = next(times for times in reversed(divisors(extent)) if can_unroll(axis, times))
            if tile[axis] < extent or math.prod(tile) > longest:
                break
        return tuple(tile[self.rank :])

    def canonical_key(self, tiling: Tiling) -> Hashable:
        """The key is equal for tilings that make the same kernel."""
        copies = [self.is_staged(tiling, read) and self.copy_lanes(tiling, read) for read in self.main.reads]
        return tiling.factors, self.unrolling(tiling), tuple(copies)

    def neighbours(self, tiling: Tiling) -> Dict[str, List[Tiling]]:
        """Returns the tilings that are one move away, by the kind of move. Some may not fit."""
        spatial, reduction = range(self.rank), range(self.rank, len(self.extents))
        return {
            "threads": [*self._moved(tiling, spatial, [(BLOCKS, THREADS)]), *self._traded(tiling, spatial, THREADS)],
            "registers": [
                *self._moved(
                    tiling, spatial, [(BLOCKS, INNER), (BLOCKS, VIRTUAL), (THREADS, INNER), (THREADS, VIRTUAL)]
                ),
                *self._traded(tiling, spatial, INNER),
            ],
            "virtual threads": list(self._moved(tiling, spatial, [(VIRTUAL, INNER)])),
            "chunk": [*self._moved(tiling, reduction, [(STEPS, CHUNK)]), *self._traded(tiling, reduction, CHUNK)],
            "copying": [tiling._replace(vector=vector) for vector in VECTORS if vector != tiling.vector],
            "unrolling": [tiling._replace(unroll=unroll) for unroll in UNROLLS if unroll != tiling.unroll],
        }

    def _moved(self, tiling: Tiling, axes: range, between: List[Tuple[int, int]]) -> Iterator[Tiling]:
        for axis, levels in itertools.product(axes, between):
            for source, target in (levels, levels[::-1]):
                whole = tiling.factors[axis][source]
                for part in divisors(whole)[1:]:
                    if part <= _LARGEST_MOVE or part == whole:
                        yield _with_move(tiling, axis, source, target, part)

    def _traded(self, tiling: Tiling, axes: range, level: int) -> Iterator[Tiling]:
        """One axis gives a small factor of that level to its outermost one, and another axis takes one from there."""
        for giver, taker in itertools.permutations(axes, 2):
            given, taken = divisors(tiling.factors[giver][level])[1:3], divisors(tiling.factors[taker][0])[1:3]
            for one, other in itertools.product(given, taken):
                yield _with_move(_with_move(tiling, giver, level, 0, one), taker, 0, level, other)


def _elements(read: Read, tile: Sequence[int]) -> int:
    """Counts the distinct elements that a tile reads. A stride leaves gaps in a span, and windows overlap in it."""
    points = (math.prod([tile[axis] for axis, _ in terms]) for terms in read.indices)
    return math.prod(map(min, spans_of(read, tile), points))


def _with_move(tiling: Tiling, axis: int, source: int, target: int, part: int) -> Tiling:
    moved = list(tiling.factors[axis])
    moved[source] //= part
    moved[target] *= part
    return tiling._replace(factors=(*tiling.factors[:axis], tuple(moved), *tiling.factors[axis + 1 :]))
