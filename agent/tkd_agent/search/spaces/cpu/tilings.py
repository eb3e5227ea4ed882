"""The tilings of one task: a convolution, a matrix product or a pool, with what is fused around it.

The loops are Ansor's: two spatial levels, a reduction, a spatial, a reduction, and a last spatial level. That one is
the register tile, with vectors along the last axis.
"""

from __future__ import annotations

import itertools
import math
from enum import IntEnum
from functools import cached_property
from typing import Dict, Hashable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.bands.footprint import has_few_weights
from tkd_agent.search.spaces.nests import Factors, apart, divisors, reducing_nest
from tkd_core.hardware.device import Device, has_dot_product
from tkd_core.ir.computation import Computation, Operation, Read

Loop = Tuple[int, int]  # axis and extent

UNROLLS = 16, 64, 512  # the first that covers a register tile is the least that a tiling needs
_FEWEST_LANES = 4
_LONGEST_VECTOR = 64  # Ansor's limit on an innermost factor
_MOST_VECTORS = 7  # in a row of a tile, even past that limit: with only one, the loads are as many as the products
_BALANCED = 0.97  # of the cores' time
_FEWEST_ROWS, _HIGHEST_TILE = 6, 4  # for each core, and in a register tile, for a task that runs by rows
_LONGEST_BODY = 100  # statements; more only cost compile time


class Staging(IntEnum):
    """Where a padded input is made."""

    WHOLE = 0
    INLINE = 1
    FIRST_LEVEL = 2
    SECOND_LEVEL = 3
    REDUCTION = 4


class Tiling(NamedTuple):
    """The choices that make one program: each axis's factors, where to pad, and how many statements to unroll."""

    factors: Tuple[Factors, ...]  # four for a spatial axis, and two for a reduction
    staging: Staging
    unroll: int


def _refit(factors: Factors, extent: int, innermost: Optional[int] = None) -> Factors:
    """The nearest factors of another extent. The outermost loop takes what is left, so the loops keep their order."""
    fitted, last = [1] * len(factors), len(factors) - 1
    if innermost:
        fitted[last], extent, last = innermost, extent // innermost, last - 1
    outermost = next((level for level in range(last + 1) if factors[level] > 1), 1)
    for level in range(last, outermost, -1):
        fitted[level] = min(divisors(extent), key=lambda divisor: apart(divisor, factors[level]))
        extent //= fitted[level]
    fitted[outermost] = extent
    return tuple(fitted)


def _follows_last_axis(read: Read, axis: int) -> bool:
    """Whether a vector along `axis` is one load, or one broadcast."""
    dimensions = [terms for size, terms in zip(read.shape, read.indices) if size > 1]
    outer = any(term == axis for terms in dimensions[:-1] for term, _ in terms)
    return read.packed or not (outer or any(t == axis and step > 1 for terms in dimensions[-1:] for t, step in terms))


def main_operation(computation: Computation) -> Optional[int]:
    """Returns the position of the nest to tile, if there is one, and vectors can run along its last axis."""
    position = reducing_nest(computation)
    if position is None:
        return None
    main = computation[position]
    vectors = main.spatial[-1] > 1 and all(_follows_last_axis(read, len(main.spatial) - 1) for read in main.reads)
    return position if vectors else None


def kernel_class(computation: Computation) -> Optional[Hashable]:
    """Tasks of one class can start from each other's tilings, whatever their shapes and what is fused after them."""
    position = main_operation(computation)
    if position is None:
        return None
    main = computation[position]
    return len(main.spatial), len(main.reduction), len(main.reads), any(read.packed for read in main.reads)


def types_of(computation: Computation) -> Tuple[str, str]:
    """Returns the element types of a task's sums and of its result, which say how much it moves for its arithmetic."""
    return computation[main_operation(computation) or 0].dtype, computation[-1].dtype.replace("uint8", "int8")


def sizes_of(computation: Computation) -> Factors:
    """Tasks of one class are near each other if these are."""
    main = computation[main_operation(computation) or 0]
    return main.spatial + main.reduction


class Tilings:
    """All the tilings that one task can have on one CPU, and the moves between them."""

    def __init__(self, computation: Computation, device: Device) -> None:
        position = main_operation(computation)
        assert position is not None, "the task has no tilings"
        self.computation, self.device, self.position = computation, device, position
        self.main: Operation = computation[position]
        self.rank, self.extents = len(self.main.spatial), self.main.spatial + self.main.reduction
        self._widest = max(device.vector_bytes // np.dtype(self.main.dtype).itemsize, 1)
        # A vector with a ragged end is often ten times slower than whole ones of half or a quarter of the width.
        whole = math.gcd(self._widest, self.main.spatial[-1])
        self.lanes = whole if whole >= _FEWEST_LANES else self._widest
        self.padded = [read for read in self.main.reads if computation[read.source].branches]
        # A depthwise dot product's padding also packs its words, which is too much to repeat at every tap.
        self._gathers_words = bool(self.padded) and (self.main.dtype, len(self.main.reduction)) == ("int32", 2)

    def _bytes(self, position: int) -> int:
        """Returns the size of one of the task's tensors. One that is padded counts in the type that it is made from."""
        operation = self.computation[position]
        stored = self.computation[operation.reads[0].source] if operation.branches and operation.reads else operation
        is_words = operation.dtype == "int32"
        return math.prod(operation.spatial) * np.dtype((operation if is_words else stored).dtype).itemsize

    @cached_property
    def row_axis(self) -> Optional[int]:
        """A task with many activations and few weights has this axis outermost, in all of its tilings.

        A core then has the same rows in one layer after another, and the kernel can be part of a chain.
        """
        axis = next(axis for axis, extent in enumerate(self.main.spatial) if extent > 1)
        if (
            self.rank == 4 and self.main.spatial[0] < _FEWEST_ROWS * self.device.cores
        ):  # a few images, one after another
            axis = max(axis, 1)
        packed = [read for read in self.main.reads if read.packed]
        weights = sum(self._bytes(read.source) for read in packed)
        activations = self._bytes(-1) + sum(self._bytes(read.source) for read in self.main.reads if not read.packed)
        has_rows = axis < self.rank - 1 and self.main.spatial[axis] >= _FEWEST_ROWS * self.device.cores
        shares_weights = all(term != axis for read in packed for terms in read.indices for term, _ in terms)
        return (
            axis
            if has_rows and shares_weights and has_few_weights(weights, activations, self.device.l2_bytes)
            else None
        )

    def _is_low(self, tile: Factors) -> bool:
        """A register tile's rows are the least that a band can have, and lie in one image."""
        *images, rows = tile[: (self.row_axis or 0) + 1]
        slices = math.prod(self.main.spatial[: len(images) + 1]) // rows
        is_small = self._bytes(-1) // slices <= self.device.l2_bytes // 32
        return math.prod(images) == 1 and (
            rows <= _HIGHEST_TILE or (is_small and slices >= _FEWEST_ROWS * self.device.cores)
        )

    def _arranged(self, tiling: Tiling) -> Tiling:
        """Every tiling passes through here, to get the order of loops that its task must have."""
        if self._gathers_words and tiling.staging == Staging.INLINE:
            tiling = tiling._replace(staging=Staging.SECOND_LEVEL)
        if self.row_axis is None:
            return tiling
        spatial = [
            (first * second * third, 1, 1, tile) if axis <= self.row_axis else (1, first * second, third, tile)
            for axis, (first, second, third, tile) in enumerate(tiling.factors[: self.rank])
        ]
        is_narrow = any(read.shape[-1] < _FEWEST_LANES for read in self.padded)  # so a copy is slow, and is made once
        is_once = tiling.staging == Staging.WHOLE or (is_narrow and tiling.staging != Staging.INLINE)
        staging = Staging.FIRST_LEVEL if is_once else tiling.staging
        return Tiling((*spatial, *tiling.factors[self.rank :]), staging, tiling.unroll)

    @cached_property
    def register_tiles(self) -> List[Factors]:
        """Whole vectors where the extent has them, times rows of at most two other axes."""
        *others, last = self.main.spatial
        widths = [width for width in divisors(last) if width <= _LONGEST_VECTOR]
        longest = max(_LONGEST_VECTOR, _MOST_VECTORS * self.lanes)
        whole = [width for width in divisors(last) if width % self.lanes == 0 and width <= longest]
        widths = whole or sorted(widths, key=lambda width: -width / math.ceil(width / self.lanes))[:3]
        most = self.device.registers
        rows = itertools.product(*([n for n in divisors(extent) if n <= most] for extent in others))
        tiles = [(*row, width) for row in rows if sum(n > 1 for n in row) <= 2 for width in widths]
        tiles = [tile for tile in tiles if self.row_axis is None or self._is_low(tile)]
        return [tile for tile in tiles if self._registers(tile) <= most] or [min(tiles, key=math.prod)]

    @cached_property
    def _full_tiles(self) -> List[Factors]:
        most = max(map(self._vectors, self.register_tiles))
        return [tile for tile in self.register_tiles if self._vectors(tile) >= 0.4 * most]

    @property
    def fill(self) -> float:
        """The best register tile keeps this share of the multiply-add units busy. It needs 8 sums, and few loads."""

        def filled(tile: Factors) -> float:
            rows, vectors = math.prod(tile[:-1]), math.ceil(tile[-1] / self.lanes)
            lanes = tile[-1] / (vectors * self._widest) / (2 if tile[-1] % self.lanes else 1)
            return lanes * min(1, rows * vectors / 8, rows * vectors / (rows + vectors))

        return max(map(filled, self.register_tiles))

    def _vectors(self, tile: Sequence[int]) -> int:
        return math.prod(tile[:-1]) * math.ceil(tile[-1] / self.lanes)

    def _registers(self, tile: Sequence[int]) -> int:
        """Beside its sums, a product holds all of the shorter side's operands, and one of the longer side's."""
        operands = min(math.prod(tile[:-1]), math.ceil(tile[-1] / self.lanes)) + 1
        is_widened = self.main.dtype == "int32" and not has_dot_product(self.device)  # so that each takes two
        return self._vectors(tile) + (2 * operands + 1 if is_widened else operands)

    def register_tile(self, tiling: Tiling) -> Factors:
        return tuple(factors[-1] for factors in tiling.factors[: self.rank])

    def with_tile(self, tiling: Tiling, tile: Factors) -> Tiling:
        """Gives `tiling`, which may be of any task of this class, this task's extents and the register tile `tile`."""
        factors = [_refit(*axis) for axis in itertools.zip_longest(tiling.factors, self.extents, tile)]
        return self._arranged(Tiling(tuple(factors), tiling.staging if self.padded else Staging.INLINE, tiling.unroll))

    def fit(self, source: Tiling, vector_bytes: int, count: int = 2) -> List[Tiling]:
        """Fits another task's tiling to this one, with the register tiles that are most like it, counted in vectors."""
        return [
            self.with_tile(source, tile) for tile in self._nearest(self.register_tiles, source, vector_bytes)[:count]
        ]

    def _nearest(self, tiles: List[Factors], source: Tiling, vector_bytes: int) -> List[Factors]:
        *rows, width = self.register_tile(source)
        width_here = width * 4 * self.lanes / vector_bytes

        def distance(tile: Factors) -> float:
            by_axis = sum(map(apart, tile, rows))
            return apart(tile[-1], width_here) + apart(math.prod(tile[:-1]), math.prod(rows)) + by_axis / 8

        return sorted(tiles, key=distance)

    def plain(self) -> List[Tiling]:
        """A task with no source schedule starts from each full register tile, with the last axis outermost or not."""
        reductions = [(1, extent) for extent in self.main.reduction]
        rows_first, columns_first = [(2, 1, 1, 1)] * (self.rank - 1), [(1, 2, 1, 1)] * (self.rank - 1)
        orders = [*rows_first, (1, 2, 1, 1)], [*columns_first, (2, 1, 1, 1)]
        tilings = [Tiling((*order, *reductions), Staging.WHOLE, UNROLLS[0]) for order in orders]
        return [self.with_tile(tiling, tile) for tile in self._full_tiles for tiling in tilings]

    def draw(self, rng: np.random.Generator) -> Tiling:
        """Draws a random tiling with a full register tile."""
        tile, factors = self._full_tiles[rng.integers(len(self._full_tiles))], []
        for axis, extent in enumerate(self.extents):
            inner = tile[axis : axis + 1]
            outer, left = [1] * (3 if inner else 2), extent // math.prod(inner)
            first, second = rng.choice(len(outer), 2)
            part = int(rng.choice(divisors(left)))
            outer[first] *= part
            outer[second] *= left // part
            factors.append((*outer, *inner))
        staging = Staging(int(rng.integers(len(Staging)))) if self.padded else Staging.INLINE
        return self._arranged(Tiling(tuple(factors), staging, int(rng.choice(UNROLLS[:2]))))

    def neighbours(self, tiling: Tiling) -> Dict[str, List[Tiling]]:
        """Returns the tilings that are one move away, by the kind of move."""
        tile = self.register_tile(tiling)
        close = [other for other in self.register_tiles if sum(a != b for a, b in zip(other, tile)) == 1]
        moves = {
            "registers": [self.with_tile(tiling, other) for other in {*close, *self._full_tiles} - {tile}],
            "blocks": list(self._moved(tiling, range(self.rank), levels=3)),
            "reduction": list(self._moved(tiling, range(self.rank, len(self.extents)), levels=2)),
            "staging": [tiling._replace(staging=s) for s in Staging if self.padded and s != tiling.staging],
            "unrolling": [tiling._replace(unroll=unroll) for unroll in UNROLLS if unroll != tiling.unroll],
        }
        return {kind: [each for each in map(self._arranged, some) if each != tiling] for kind, some in moves.items()}

    def _moved(self, tiling: Tiling, axes: range, levels: int) -> Iterator[Tiling]:
        for axis, (source, target) in itertools.product(axes, itertools.permutations(range(levels), 2)):
            for part in divisors(tiling.factors[axis][source])[1:]:
                moved = list(tiling.factors[axis])
                moved[source] //= part
                moved[target] *= part
                yield tiling._replace(factors=(*tiling.factors[:axis], tuple(moved), *tiling.factors[axis + 1 :]))

    def _level(self, tiling: Tiling, level: int, reduction: bool = False) -> List[Loop]:
        axes = range(self.rank, len(self.extents)) if reduction else range(self.rank)
        return [(axis, tiling.factors[axis][level]) for axis in axes]

    def _inner_loops(self, tiling: Tiling) -> List[Loop]:
        return self._level(tiling, 0, True) + self._level(tiling, 2) + self._level(tiling, 1, True)

    def parallel(self, tiling: Tiling) -> Tuple[int, float]:
        """Returns how many outer loops the cores share, and how evenly."""
        loops = self._level(tiling, 0) + ([] if tiling.staging == Staging.FIRST_LEVEL else self._level(tiling, 1))
        best, iterations = (0, 0.0), 1
        for count, (_, extent) in enumerate(loops, 1):
            iterations *= extent
            balance = iterations / (math.ceil(iterations / self.device.cores) * self.device.cores)
            if count > (self.row_axis or 0) and best[1] < min(balance, _BALANCED):
                best = count, balance
        return best

    def vector(self, tiling: Tiling) -> int:
        """A row of the register tile is cut into such vectors: LLVM makes slow code of one with 24 lanes."""
        width = self.register_tile(tiling)[-1]
        return width if width % self.lanes else width & -width

    def _statements(self, tiling: Tiling) -> int:
        return math.prod(self.register_tile(tiling)) // self.vector(tiling)

    def unroll_limit(self, tiling: Tiling) -> int:
        """Accumulators stay in registers only if their tile is unrolled."""
        return max(tiling.unroll, self._statements(tiling))

    def _body(self, tiling: Tiling) -> int:
        statements, limit = self._statements(tiling), self.unroll_limit(tiling)
        for _, extent in reversed(self._inner_loops(tiling)):
            if statements * extent > limit:
                break
            statements *= extent
        return statements

    def survives_pruning(self, tiling: Tiling) -> bool:
        return self._body(tiling) <= _LONGEST_BODY

    def canonical_key(self, tiling: Tiling) -> Hashable:
        """The key is equal for tilings that run the same loops in the same order, so that only one is built."""
        first, second = self._level(tiling, 0), self._level(tiling, 1)
        runs = [first, second] if tiling.staging == Staging.FIRST_LEVEL else [first + second]
        merged = []
        for loops in (*runs, self._inner_loops(tiling)):
            by_axis = itertools.groupby((loop for loop in loops if loop[1] > 1), key=lambda loop: loop[0])
            merged.append(tuple((axis, math.prod(extent for _, extent in same)) for axis, same in by_axis))
        balance = round(self.parallel(tiling)[1], 1)
        return tuple(merged), self.register_tile(tiling), tiling.staging, self._body(tiling), balance
