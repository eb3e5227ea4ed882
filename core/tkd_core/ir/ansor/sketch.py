"""Replays Ansor's steps, less their split factors, into stages and loops.

A log names stages and loops by position only. With a description of the task they are all known from the
start; without one they are made up as the steps mention them, and only split loops get an extent.

A step is a list that begins with its kind and its stage. Ansor's kinds are:

    SP    split: loop, extent, factors            CA   compute at: host, the host's loop
    FSP   follow a split: loop, step, levels      CI   inline
    FFSP  follow fused splits: loop, steps, level CR   compute at the root
    FU    fuse: loops                             CHR  add a cache that it is read through
    RE    reorder: loops                          CHW  add a cache that it is written through
    AN    annotate: loop, annotation              RF   factor a reduction: loop, its new place
    PR    pragma: loop, text                      SA   align storage, which no feature reads
"""

from __future__ import annotations

from math import prod
from typing import List, NamedTuple, Optional, Sequence

from tkd_core.ir.computation import Computation, Operation, Read
from tkd_core.ir.schedule import R0, R1, R2, REDUCTION_LEVELS, S0, S1, S2, S3, S4, Step

UNROLL, VECTORIZE, PARALLEL, VIRTUAL_THREAD, BLOCK, THREAD = range(1, 7)
_SAME_BINDING = {7: BLOCK, 8: THREAD, 9: BLOCK, 10: THREAD}  # the y and z dimensions
_SPATIAL_SPLITS = {1: (S0, S2), 2: (S0, S2, S3), 3: (S0, S2, S3, S4), 4: (S0, S1, S2, S3, S4)}
_REDUCTION_SPLITS = {1: (R1, R2), 2: (R0, R1, R2)}
_MOST_POSITIONS = 256  # of stages or loops; a larger index is a damaged record
_LONGEST_LOOP = 1 << 48

# [axis, level, slot, annotation]; the slot is its place in a program's extents. A fused loop has several.
Part = List[int]


class Stage:
    """A stage is one operation's loops, as the steps so far have left them. Its `host` is the stage that it runs in."""

    cache = tiled = inlined = False
    unroll_limit = 0
    host: Optional[Stage] = None
    anchor: Optional[Part] = None  # the loop of the host that this stage runs in
    fetches: Optional[int] = None  # the operation whose result it copies into a cache
    first_split: Optional[int] = None  # a position in the steps

    def __init__(self, source: int, operation: Optional[Operation]) -> None:
        self.source = source
        self.operation = operation
        self.loops: List[List[Part]] = []
        self.parts: List[Part] = []  # of all loops, once the last step is replayed
        self.axes = 0


class _Split(NamedTuple):
    position: int  # of its step
    loop: List[int]  # the slots of the loop that is split
    slots: slice  # of the loops that it makes


def outline(steps: Sequence[Step]) -> List[Step]:
    """Replace each split's factors by their number, which leaves what all programs of a sketch share."""
    return [("SP", step[1], step[2], len(step[4])) if step[0] == "SP" else step for step in steps]


class Sketch:
    """A sketch is the loop structure that programs share if they differ only in their tile sizes.

    Each loop has a slot in place of its extent. A sketch does not change once it is made, so threads may share it.
    """

    def __init__(self, outlined: Sequence[Step], computation: Computation) -> None:
        self.stages = [Stage(source, operation) for source, operation in enumerate(computation)]
        self._operations = len(computation)
        self._constants: List[int] = []
        self._splits: List[_Split] = []
        for position in range(len(outlined)):
            self._apply(outlined, position)
        # Consumers first: where a stage runs, and how much of it, follows from them.
        self.live = [s for s in self.stages[::-1] if not s.inlined and (s.operation.cost if s.operation else s.loops)]
        for stage in self.live:
            self._loop(stage, 0)
            stage.parts = [part for loop in stage.loops for part in loop]

    @property
    def slots(self) -> int:
        """A program of this sketch has so many extents."""
        return len(self._constants)

    def extents(self, steps: Sequence[Step]) -> List[int]:
        """Give the extent of every loop, by slot, in the program that has these steps."""
        extents = self._constants.copy()
        for position, loop, slots in self._splits:
            step = steps[position]
            kind, extent, factors = step[0], 0, []
            if kind == "SP":
                extent, factors = step[3], step[4]
            elif kind == "FSP":
                extent, followed = steps[step[3]][3:5]
                factors = [*followed[: step[4] - 1], prod(followed[step[4] - 1 :])]
            elif kind == "FFSP":
                factors = [prod([steps[source][4][step[4]] for source in step[3]])]
            extent = extent or prod([extents[slot] for slot in loop])
            extents[slots] = -(-extent // prod(factors)), *factors
        if extents and not 1 <= min(extents) <= max(extents) < _LONGEST_LOOP:
            raise ValueError("a loop has no iterations, or too many")
        return extents

    def _apply(self, outlined: Sequence[Step], position: int) -> None:
        step = outlined[position]
        kind, stage = step[0], self._stage(step[1])
        if kind == "SP":
            self._split(stage, step[2], step[3], position)
            stage.tiled = stage.tiled or step[3] >= 3
            stage.first_split = stage.first_split or position
        elif kind == "AN":
            for part in self._loop(stage, step[2]):
                part[3] = _SAME_BINDING.get(step[3]) or step[3]
        elif kind == "FSP":
            place, followed, levels = step[2], outlined[step[3]], step[4]
            factors = range(followed[3] if followed[0] == "SP" else 0)
            # It copies the first `levels - 1` factors of the split that it follows, and joins the rest into one.
            self._split(stage, place, len(factors[: levels - 1]) + 1 if factors else 0, position)
        elif kind == "FU":
            first, last = step[2][0], step[2][-1]
            self._loop(stage, last)
            stage.loops[first : last + 1] = [[part for loop in stage.loops[first : last + 1] for part in loop]]
        elif kind == "RE":
            self._loop(stage, len(step[2]) - 1)
            stage.loops = [stage.loops[place] for place in step[2]]
        elif kind == "CA":
            stage.host = self._stage(step[2])
            stage.anchor = self._loop(stage.host, step[3])[-1]
        elif kind in ("CI", "CR"):
            stage.inlined, stage.host = kind == "CI", None
        elif kind == "PR":
            name, _, value = step[3].partition("$")
            if name == "auto_unroll_max_step":
                stage.unroll_limit = min(max(int(value), 0), _LONGEST_LOOP)
        elif kind == "FFSP":
            self._split(stage, step[2], 1, position)
        elif kind == "CHR":
            cache = Stage(-1, None)
            cache.cache, cache.fetches = True, stage.source
            self.stages.insert(step[1] + 1, cache)
        elif kind == "CHW":
            self.stages.insert(step[1], _cache_write(stage))
        elif kind == "RF":
            self.stages.insert(step[1], self._factor_reduction(stage, step[2], step[3], position))
        elif kind != "SA":
            raise ValueError(f"unknown step {kind!r}")

    def _stage(self, place: int) -> Stage:
        while len(self.stages) <= place < _MOST_POSITIONS:
            self.stages.append(Stage(self._operations, None))
            self._operations += 1
        return self.stages[place]

    def _new_loop(self, axis: int, level: int, extent: int = 1) -> List[Part]:
        self._constants.append(extent)
        return [[axis, level, self.slots - 1, 0]]

    def _loop(self, stage: Stage, place: int) -> List[Part]:
        """Loops are made on first use, because most stages are inlined untouched."""
        if not stage.loops and stage.operation:
            spatial, reduction = stage.operation.spatial, stage.operation.reduction
            stage.loops = [self._new_loop(axis, S2, extent) for axis, extent in enumerate(spatial)]
            stage.loops += [self._new_loop(axis, R2, extent) for axis, extent in enumerate(reduction, len(spatial))]
            stage.axes = len(stage.loops)
        while len(stage.loops) <= place < _MOST_POSITIONS:
            stage.loops.append(self._new_loop(stage.axes, S2))
            stage.axes += 1
        return stage.loops[place]

    def _derive(self, loop: List[Part], axis: int, levels: Sequence[int], position: int) -> List[List[Part]]:
        """Make new loops, whose extents each program's step at `position` will give."""
        self._splits.append(_Split(position, [part[2] for part in loop], slice(self.slots, self.slots + len(levels))))
        return [self._new_loop(axis, level) for level in levels]

    def _split(self, stage: Stage, place: int, factors: int, position: int) -> None:
        loop = self._loop(stage, place)
        axis, level = loop[-1][:2]
        # Tiling splits a reduction into fewer levels than the spatial axes before it.
        reduces = level in REDUCTION_LEVELS or (stage.tiled and factors < 3)
        levels: Sequence[int] = _REDUCTION_SPLITS[factors] if reduces else _SPATIAL_SPLITS[factors]
        if (level, factors, len(loop)) == (S4, 1, 1):  # a register tile's row, cut into vectors
            levels = S4, S4
        stage.loops[place : place + 1] = self._derive(loop, axis, levels, position)

    def _factor_reduction(self, stage: Stage, place: int, new_place: int, position: int) -> Stage:
        """A new stage keeps one reduction loop as a spatial one, and the old one sums over it."""
        factored = self._loop(stage, place)[-1:]
        loops = stage.loops[:place] + stage.loops[place + 1 :]
        loops[new_place:new_place] = self._derive(factored, factored[0][0], [S2], position)
        partial = _cache_write(stage)
        partial.loops, partial.axes = loops, len(loops)
        if new_place:
            self._loop(stage, new_place - 1)
        stage.loops += self._derive(factored, stage.axes, [R2], position)
        return partial


def _cache_write(stage: Stage) -> Stage:
    """A new stage takes over the computing, and the old one copies its result."""
    cache = Stage(_MOST_POSITIONS + stage.source, stage.operation)
    cache.cache = True
    if stage.operation:
        shape = stage.operation.spatial
        copy = Read(cache.source, shape, tuple([((axis, 1.0),) for axis in range(len(shape))]))
        stage.operation = Operation(shape, (), (copy,), cost=1)
    stage.loops, stage.axes = [], 0
    return cache
