"""Writes the kernel of a tiling. It has the loops, the threads and the shared memory that its steps describe."""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from tkd_agent.gpu.elements import IN_VECTORS, Elements, Indices, stored_as
from tkd_agent.gpu.formula import DOT, LOAD, Expression, Formula, Tensor, Unwritable
from tkd_agent.gpu.source import BARRIER, UNROLL, Source, declare_shared, finish, write_results
from tkd_agent.gpu.values import Block, Index, Scalar, Variable, offset_of
from tkd_agent.search.spaces.gpu.tilings import (
    BLOCKS,
    HALF_RUN,
    INNER,
    STEPS,
    THREADS,
    Tiling,
    Tilings,
    spans_of,
)
from tkd_core.ir.computation import Read

_LANES = 4
_SLOWER_COPY = 1.5  # times as many turns may be taken, to save the divisions
_IN_FLIGHT = 8  # elements that a thread loads before it stores any, which each cost a register
_ROOMY = 64  # free registers, with which it loads twice as many


def write_tiled(formula: Formula, space: Tilings, tiling: Tiling) -> Source:
    """Raises Unwritable unless the formula is the very product that the space describes."""
    return _Tiled(formula, space, tiling).write()


class _Operand(NamedTuple):
    """One side of the product. A staged one has a copy of a box of its elements in the shared `array`."""

    load: Expression
    read: Read
    array: Optional[str] = None
    box: Tuple[int, ...] = ()
    pitches: Tuple[int, ...] = ()  # a strided read with no window skips elements, and so does the copy


class _Tiled:
    def __init__(self, formula: Formula, space: Tilings, tiling: Tiling) -> None:
        self._code, self._space, self._tiling = Elements(formula), space, tiling
        self._main, loads = _product(formula, space)
        self._operands = [self._operand(*pair) for pair in zip(loads, space.main.reads)]
        self._threads, self._pairs = space.level(tiling, THREADS), space.pairs(tiling)
        self._sum_type = "int" if space.main.dtype == "int32" else "float"

        code, spatial = self._code, tiling.factors[: space.rank]
        self._thread = code.builtin("get_local_id(0)", self._threads)
        block = code.builtin("get_group_id(0)", space.level(tiling, BLOCKS))
        blocks = code.unravel(block, [factors[BLOCKS] for factors in spatial])
        threads = code.unravel(self._thread, [factors[THREADS] for factors in spatial])
        self._corner = tuple(map(Index.times, blocks, space.block_tile(tiling)))
        # A thread's results, within the block's tile. Those along the last axis are neighbours in this list.
        by_axis = [
            [thread.plus(copy * count).times(inner).plus(n) for copy in range(virtual) for n in range(inner)]
            for thread, (_, virtual, count, inner) in zip(threads, spatial)
        ]
        self._places: List[Indices] = list(itertools.product(*by_axis))
        self._lanes = math.gcd(spatial[-1][INNER], _LANES)

    def _operand(self, load: Expression, read: Read) -> _Operand:
        if not self._space.is_staged(self._tiling, read):
            return _Operand(load, read)
        pitches = (*(int(terms[0][1]) if len(terms) == 1 else 1 for terms in read.indices[:-1]), 1)
        spans = spans_of(read, self._space.block_tile(self._tiling))
        box = tuple((span - 1) // pitch + 1 for span, pitch in zip(spans, pitches))
        array = declare_shared(self._code, stored_as(self._space.main.dtype), math.prod(box))
        return _Operand(load, read, array, box, pitches)

    def write(self) -> Source:
        code, space, tiling = self._code, self._space, self._tiling
        sums = [code.fresh_name("sum") for _ in self._places]
        pairs = [code.fresh_name("pair") for _ in self._places[::2]] if self._pairs else []
        code.top.lines += [f"{self._sum_type} {name} = 0;" for name in sums] + [f"uint {name} = 0;" for name in pairs]

        counts = [factors[STEPS] for factors in tiling.factors[space.rank :]]
        loops, steps = self._nest(code.top, counts, [f"{UNROLL} 1"] * len(counts))
        step = loops[-1] if loops else code.top
        corner = self._corner + tuple(map(Index.times, steps, space.chunk(tiling)))
        staged = [operand for operand in self._operands if operand.array]
        if staged:
            step.lines += [BARRIER] if loops else []
            for operand in staged:
                self._copy(operand, corner, step)
            step.lines.append(BARRIER)
        self._multiply(corner, step, pairs or sums)
        if pairs and loops and math.prod(space.main.reduction) > HALF_RUN:
            every = max(HALF_RUN // math.prod(space.chunk(tiling)), 1)
            done = code.scalar(offset_of(steps, counts).plus(1))
            widening = Block(step, [f"if ((uint){done.text} % {every}u == 0)"])
            widening.lines += _widened(pairs, sums)
            widening.close()
        for loop in reversed(loops):
            loop.close()
        code.top.lines += _widened(pairs, sums)
        self._finish_results(sums)
        return finish(code, space.level(tiling, BLOCKS), self._threads)

    def _nest(self, parent: Block, counts: Sequence[int], pragmas: Sequence[str]) -> Tuple[List[Block], Indices]:
        """Opens a loop for each count that is over 1."""
        loops, indices = [parent], []
        for count, pragma in zip(counts, pragmas):
            loop, index = self._code.loop(loops[-1], count, pragma) if count > 1 else (None, Index(0))
            loops += [loop] if loop else []
            indices.append(index)
        return loops[1:], tuple(indices)

    def _copy(self, operand: _Operand, corner: Indices, step: Block) -> None:
        """The block's threads take the box's vectors in turn, so that neighbours read neighbours."""
        code, dtype = self._code, self._space.main.dtype
        code.lanes = lanes = self._space.copy_lanes(self._tiling, operand.read)
        vectors, copiers = math.prod(operand.box) // lanes, self._copiers(operand.box, lanes)
        is_roomy = self._space.register_limit(self._tiling) - self._space.registers(self._tiling) >= _ROOMY
        turns, in_flight = math.ceil(vectors / copiers), (2 * _IN_FLIGHT if is_roomy else _IN_FLIGHT) // lanes
        loop, turn = code.loop(step, turns, UNROLL if turns <= in_flight else f"{UNROLL} {in_flight}")
        number = turn.times(copiers).plus(self._thread)
        inside = code.all_of(code.is_less(self._thread, Index(copiers)), code.is_less(number, Index(vectors)))
        origin, values = code.indices_of(operand.load, corner), []
        *outer, last = code.unravel(number.times(lanes), operand.box)
        for lane in range(lanes):
            within = map(Index.times, (*outer, last.plus(lane)), operand.pitches)
            values.append(code.element(int(operand.load.value), tuple(map(Index.plus, origin, within))))
        statement = code.store(str(operand.array), "__local", dtype, number.times(lanes), values)
        loop.lines.append(statement if inside == code.true else f"if ({inside.text}) {statement}")
        loop.close()

    def _copiers(self, box: Sequence[int], lanes: int) -> int:
        """A few threads may rest, so that a turn covers whole rows or planes, and no index needs a division in it."""
        slices = (math.prod(box[first:]) // lanes for first in range(len(box)))
        counts = (self._threads // size * size for size in slices if size)
        turns = math.ceil(math.prod(box) / lanes / self._threads)
        return next((n for n in counts if n and math.prod(box) / lanes / n <= turns * _SLOWER_COPY), self._threads)

    def _multiply(self, corner: Indices, step: Block, sums: List[str]) -> None:
        code, order, rank = self._code, self._space.chunk_order, self._space.rank
        chunk, unrolling = self._space.chunk(self._tiling), self._space.unrolling(self._tiling)
        pragmas = [f"{UNROLL} {unrolling[axis - rank]}" for axis in order]
        loops, indices = self._nest(step, [chunk[axis - rank] for axis in order], pragmas)
        within = tuple(indices[order.index(axis)] for axis in sorted(order))
        body, code.lanes = loops[-1] if loops else step, self._lanes
        factors = [
            [self._factor(each, corner, place + within, body) for each in self._operands] for place in self._places
        ]
        if self._pairs:
            for name, left, right in zip(sums, factors[::2], factors[1::2]):
                one, other = (code.compute("half2", "(half2)({}, {})", *lanes) for lanes in zip(left, right))
                body.lines.append(f"{name} = as_uint(fma({one.text}, {other.text}, as_half2({name})));")
        elif self._sum_type == "int":
            body.lines += [f"{name} = {DOT}_plus({a.text}, {b.text}, {name});" for name, (a, b) in zip(sums, factors)]
        else:
            for name, both in zip(sums, factors):
                one, other = (code.converted(factor, "float") for factor in both)
                body.lines.append(f"{name} += {one.text} * {other.text};")
        for loop in reversed(loops):
            loop.close()

    def _factor(self, operand: _Operand, corner: Indices, place: Indices, body: Block) -> Scalar:
        """Returns an operand's element, as it is stored, for one place within the block's tile."""
        code = self._code
        if operand.array is None:
            indices = code.indices_of(operand.load, tuple(map(Index.plus, corner, place)))
            return code.converted(code.element(int(operand.load.value), indices), stored_as(self._space.main.dtype))
        within = [
            reduce(Index.plus, (place[axis].times(int(stride) // pitch) for axis, stride in terms), Index(0))
            for terms, pitch in zip(operand.read.indices, operand.pitches)
        ]
        copy = Tensor(operand.array, self._space.main.dtype, operand.box)
        return code.load(operand.array, "__local", copy, offset_of(within, operand.box), code.true, body)

    def _finish_results(self, sums: List[str]) -> None:
        """Whatever is fused after the product is applied to the sums in their registers."""
        code, result = self._code, self._code.formula[-1]
        places = [tuple(map(Index.plus, self._corner, place)) for place in self._places]
        known = {place: Scalar(name, self._sum_type, code.top) for place, name in zip(places, sums)}

        def sum_at(number: int, place: Indices) -> Scalar:
            if number != self._main or place not in known:
                raise Unwritable("a result needs another thread's sum")
            return known[place]

        code.in_line, code.long_reduction = 0, sum_at
        code.lanes = lanes = self._lanes if result.dtype in IN_VECTORS else 1
        for first in range(0, len(places), lanes):
            write_results(code, code.top, places[first : first + lanes], code.true)


def _widened(pairs: List[str], sums: List[str]) -> List[str]:
    """Returns the statements that move the sums in half precision into those in float32."""
    return [
        f"{low} += (float)as_half2({pair}).s0; {high} += (float)as_half2({pair}).s1; {pair} = 0;"
        for pair, low, high in zip(pairs, sums[::2], sums[1::2])
    ]


def _product(formula: Formula, space: Tilings) -> Tuple[int, Sequence[Expression]]:
    """Returns the product's position and its two loads. A task's description only guesses at an index that wraps."""
    reducing = [(number, tensor) for number, tensor in enumerate(formula) if tensor.reduction]
    if len(reducing) != 1:
        raise Unwritable("it is not one product")
    ((number, main),) = reducing
    if (
        not main.element
        or main.combiner != "+"
        or main.element.operator not in ("*", DOT)
        or formula[-1].shape != main.shape
    ):
        raise Unwritable("it is no sum of products")
    probe = Elements(formula)
    axes = [Variable(f"axis{n}", 0, extent - 1, probe.top) for n, extent in enumerate(main.shape + main.reduction)]
    numbers: Dict[Variable, int] = {variable: n for n, variable in enumerate(axes)}
    for load, read in zip(main.element.operands, space.main.reads):
        if load.operator != LOAD or main.shape + main.reduction != space.extents:
            raise Unwritable("an operand is converted inside the product")
        indices = probe.indices_of(load, tuple(map(Index.of, axes)))
        if [{(numbers.get(each), by) for each, by in index.terms} for index in indices] != list(map(set, read.indices)):
            raise Unwritable("an index is no sum of the product's axes")
    return number, main.element.operands
