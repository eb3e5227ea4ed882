"""The fixed schedule of a function with long reductions: a softmax, a normalisation, or a global pool.

A row is the part of the result that shares its reductions. A team of threads computes each of those together, through
shared memory, and then shares out the row. So the whole function is one launch, however many reductions it has.
"""

from __future__ import annotations

import math
from typing import Dict, FrozenSet, List, Sequence, Set, Tuple

from tkd_agent.gpu.elements import MOST_UNROLLED, Elements, Indices, combination
from tkd_agent.gpu.formula import AXIS, LOAD, Expression, Formula, Tensor, Unwritable
from tkd_agent.gpu.source import BARRIER, UNROLL, Source, declare_shared, finish, write_results
from tkd_agent.gpu.values import Block, Scalar
from tkd_core.hardware.device import Device

_LANES, _SECTOR = 4, 8  # elements in a vector, and in one transfer from memory
_THREADS, _LARGEST_BLOCK = 128, 256
_TURNS = 4  # of a thread's loop, where the rows are enough to fill the device without a larger team
_NEUTRAL = {"+": "0.0f", "max": "-INFINITY", "min": "INFINITY"}

_Axes = FrozenSet[int]


def needs_team(tensor: Tensor, formula: Formula) -> bool:
    """One thread computes a short reduction, unless its neighbours would all compute the same."""
    terms, uses = math.prod(tensor.reduction), math.prod(formula[-1].shape) / math.prod(tensor.shape)
    return terms > MOST_UNROLLED or (terms > 1 and terms * uses > 2 * MOST_UNROLLED)


def write_rows(formula: Formula, device: Device, most_threads: int) -> Source:
    """Raises Unwritable if the reductions do not fall into rows."""
    return _Rows(formula, device, most_threads).write()


class _Rows:
    def __init__(self, formula: Formula, device: Device, most_threads: int) -> None:
        self._code, self._shape = Elements(formula), formula[-1].shape
        reducing = [tensor for tensor in formula if needs_team(tensor, formula)]
        self._code.in_line = min(math.prod(tensor.reduction) for tensor in reducing) - 1
        self._code.long_reduction = self._reduce
        self._kept = sorted(_row_axes(formula, self._code.in_line))
        self._rows = math.prod(self._shape[axis] for axis in self._kept)
        if any(math.prod(each.shape) < self._rows or "float" not in each.dtype for each in reducing):
            raise Unwritable("several rows would repeat one reduction, or it is not of floats")

        self._along = runs_along_memory(reducing[0])
        terms = max(math.prod(tensor.reduction) // self._lanes(tensor.reduction) for tensor in reducing)
        idle = device.multiprocessors * device.resident_threads / self._rows
        # Where the rows lie side by side, neighbouring threads take enough of them to use a whole transfer.
        fewest = 1 if self._along else min(_SECTOR, self._rows, most_threads)
        wanted = max(terms / _TURNS, min(idle, terms), device.warp / 4 if self._along else 1)
        self._team = 1 << int(math.log2(min(wanted, terms, min(_LARGEST_BLOCK, most_threads) // fewest)))
        self._teams = min(max(min(_THREADS, most_threads) // self._team, fewest), self._rows)

        self._thread = self._code.builtin("get_local_id(0)", self._team * self._teams)
        slow, fast = self._code.divided(self._thread, self._team if self._along else self._teams)
        self._own_team, self._member = (slow, fast) if self._along else (fast, slow)

    def write(self) -> Source:
        """A team beyond the last row repeats that row and stores nothing, since every thread must meet the barriers."""
        code, blocks = self._code, math.ceil(self._rows / self._teams)
        first = code.builtin("get_group_id(0)", blocks).times(self._teams)
        row, is_real = code.clamped(first.plus(self._own_team), self._rows)
        at = dict(zip(self._kept, code.unravel(row, [self._shape[axis] for axis in self._kept])))
        swept = [axis for axis in range(len(self._shape)) if axis not in at]
        extents = [self._shape[axis] for axis in swept]
        is_contiguous = swept[-1:] == [len(self._shape) - 1] and "float" in code.formula[-1].dtype
        loop, places, inside = self._share_out(extents, self._lanes(extents) if is_contiguous else 1)
        whole = [{**at, **dict(zip(swept, place))} for place in places]
        ordered = [tuple(each[axis] for axis in range(len(self._shape))) for each in whole]
        write_results(code, loop, ordered, code.all_of(is_real, inside))
        loop.close()
        return finish(code, blocks, self._team * self._teams)

    def _lanes(self, extents: Sequence[int]) -> int:
        return math.gcd(extents[-1], _LANES) if self._along and extents else 1

    def _share_out(self, extents: Sequence[int], lanes: int) -> Tuple[Block, List[Indices], Scalar]:
        """Opens a loop in which a team covers some axes. It also returns a thread's places, and whether they exist."""
        code, vectors = self._code, math.prod(extents) // lanes
        code.lanes, turns = lanes, math.ceil(vectors / self._team)
        loop, turn = code.loop(code.top, turns, UNROLL if turns <= _TURNS else f"{UNROLL} {_TURNS}")
        number, inside = code.clamped(turn.times(self._team).plus(self._member), vectors)
        return loop, [tuple(code.unravel(number.times(lanes).plus(lane), extents)) for lane in range(lanes)], inside

    def _reduce(self, number: int, indices: Indices) -> Scalar:
        """Its statements go before whichever loop first asks for it."""
        code, tensor = self._code, self._code.formula[number]
        if any(variable.block is not code.top for index in indices for variable, _ in index.terms):
            raise Unwritable("a reduction differs within a row")
        total, combine, lanes = code.fresh_name("total"), combination(tensor.combiner).format, code.lanes
        loop, places, inside = self._share_out(tensor.reduction, self._lanes(tensor.reduction))
        for term in [code.term(tensor, indices + place) for place in places]:
            update = f"{total} = {combine(total, term.text)};"
            loop.lines.append(update if inside == code.true else f"if ({inside.text}) {update}")
        code.top.lines.append(f"float {total} = {_NEUTRAL[tensor.combiner]};")
        loop.close()
        code.lanes = lanes
        if self._team > 1:
            self._gather(total, tensor.combiner)
        return Scalar(total, "float", code.top)

    def _gather(self, total: str, combiner: str) -> None:
        """Halves the team until one member has all of its parts, which the others then read."""
        code, combine = self._code, combination(combiner).format
        parts, pitch = declare_shared(code, "float", self._team * self._teams), 1 if self._along else self._teams
        thread, member = code.scalar(self._thread).text, code.scalar(self._member).text
        first = code.scalar(self._own_team.times(self._team if self._along else 1)).text
        code.top.lines += [f"{parts}[{thread}] = {total};", BARRIER]
        for level in reversed(range(self._team.bit_length() - 1)):
            own, other = f"{parts}[{thread}]", f"{parts}[{thread} + {pitch << level}]"
            code.top.lines += [f"if ({member} < {1 << level}) {own} = {combine(own, other)};", BARRIER]
        code.top.lines.append(f"{total} = {parts}[{first}];")


def _axes_in(expression: Expression) -> Set[int]:
    return {int(part.value) for part in expression.walk() if part.operator == AXIS}


def runs_along_memory(tensor: Tensor) -> bool:
    """Says whether neighbouring terms of a reduction are neighbours in what it reads."""
    assert tensor.element
    lasts = (part.operands[-1] for part in tensor.element.walk() if part.operator == LOAD and part.operands)
    return any(axis >= len(tensor.shape) for last in lasts for axis in _axes_in(last))


def _row_axes(formula: Formula, in_line: int) -> _Axes:
    """Returns the axes of the result on which it depends which element of a long reduction is needed."""
    found: Dict[int, _Axes] = {}  # the same for each tensor, in its own axes
    for number, tensor in enumerate(formula):
        if math.prod(tensor.reduction) > in_line:
            found[number] = frozenset(range(len(tensor.shape)))
            continue
        loads = (part for part in tensor.element.walk() if part.operator == LOAD) if tensor.element else ()
        indices = (load.operands[axis] for load in loads for axis in found[int(load.value)])
        found[number] = frozenset(axis for index in indices for axis in _axes_in(index) if axis < len(tensor.shape))
    return frozenset(axis for axis in found[len(formula) - 1] if formula[-1].shape[axis] > 1)
