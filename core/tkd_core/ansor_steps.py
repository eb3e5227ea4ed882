"""Replays Ansor's transform steps into a Schedule, with no TVM and no lowering.

A log names stages and loops by position only. With a description of the task they are all known from the
start; without one they are made up as the steps mention them, and only split loops get an extent.
"""

from __future__ import annotations

from math import prod
from typing import Dict, List, Optional, Sequence

from tkd_core.computation import Computation, Operation, Read
from tkd_core.schedule import R0, R1, R2, REDUCTION_LEVELS, S0, S1, S2, S3, S4, Nest, Schedule, Step

_UNROLL, _VECTORIZE, _PARALLEL, _VIRTUAL_THREAD, _BLOCK, _THREAD = range(1, 7)
_SAME_BINDING = {7: _BLOCK, 8: _THREAD, 9: _BLOCK, 10: _THREAD}  # the y and z dimensions
_SPATIAL_SPLITS = {1: (S0, S2), 2: (S0, S2, S3), 3: (S0, S2, S3, S4), 4: (S0, S1, S2, S3, S4)}
_REDUCTION_SPLITS = {1: (R1, R2), 2: (R0, R1, R2)}
_MOST_POSITIONS = 256  # of stages or loops; a larger index is a damaged record

# [axis, level, extent, annotation]. A loop is a list of these, longer than one once it is fused.
_Part = List[int]


class _Stage:
    cache = tiled = inlined = False
    unroll_limit = 0
    host: Optional[_Stage] = None
    anchor: Optional[_Part] = None  # the loop of the host that this stage runs in
    nest: Nest

    def __init__(self, source: int, operation: Optional[Operation]) -> None:
        self.source = source
        self.operation = operation
        self.loops: List[List[_Part]] = []
        self.parts: List[_Part] = []
        self.axes = 0

    def loop(self, position: int) -> List[_Part]:
        """The loop at a position. Loops are made on first use, because most stages are inlined untouched."""
        if not self.loops and self.operation:
            spatial, reduction = self.operation.spatial, self.operation.reduction
            self.loops = [[[axis, S2, extent, 0]] for axis, extent in enumerate(spatial)]
            self.loops += [[[axis, R2, extent, 0]] for axis, extent in enumerate(reduction, len(spatial))]
            self.axes = len(self.loops)
        while len(self.loops) <= position < _MOST_POSITIONS:
            self.loops.append([[self.axes, S2, 1, 0]])
            self.axes += 1
        return self.loops[position]

    def split(self, position: int, extent: int, factors: Sequence[int], own: bool) -> None:
        loop = self.loop(position)
        axis, level = loop[-1][:2]
        extent = extent or prod([part[2] for part in loop])
        # Tiling splits a reduction into fewer levels than the spatial axes before it.
        if level in REDUCTION_LEVELS or (self.tiled and len(factors) < 3):
            levels: Sequence[int] = _REDUCTION_SPLITS[len(factors)]
        else:
            levels = _SPATIAL_SPLITS[len(factors)]
            self.tiled = self.tiled or (own and len(factors) >= 3)
        extents = (-(-extent // prod(factors)), *factors)
        if min(extents) < 1:
            raise ValueError("a loop has no iterations")
        self.loops[position : position + 1] = [[[axis, at, size, 0]] for at, size in zip(levels, extents)]


def parse_steps(steps: Sequence[Step], computation: Optional[Computation] = None) -> Schedule:
    """Raises ValueError for steps that Ansor cannot have written."""
    try:
        stages = _replay(steps, computation or ())
        live = [s for s in reversed(stages) if not s.inlined and (s.operation.cost if s.operation else s.loops)]
        for stage in live:
            stage.loop(0)
            stage.parts = [part for loop in stage.loops for part in loop]
        # Consumers first: where a stage runs, and how much of it, follows from them.
        for stage in live:
            stage.nest = _nest(stage, stages)
        return Schedule(steps, [stage.nest for stage in live])
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"not Ansor's steps: {error!r}") from None


def _replay(steps: Sequence[Step], computation: Computation) -> List[_Stage]:
    stages = [_Stage(source, operation) for source, operation in enumerate(computation)]

    def stage_at(position: int) -> _Stage:
        while len(stages) <= position < _MOST_POSITIONS:
            stages.append(_Stage(-1, None))
        return stages[position]

    for step in steps:
        kind, stage = step[0], stage_at(step[1])
        if kind == "SP":
            stage.split(step[2], step[3], step[4], own=True)
        elif kind == "AN":
            for part in stage.loop(step[2]):
                part[3] = _SAME_BINDING.get(step[3]) or step[3]
        elif kind == "FSP":
            extent, factors = steps[step[3]][3:5]
            kept = step[4] - 1
            stage.split(step[2], extent, [*factors[:kept], prod(factors[kept:])], own=False)
        elif kind == "FU":
            first, last = step[2][0], step[2][-1]
            stage.loop(last)
            stage.loops[first : last + 1] = [[part for loop in stage.loops[first : last + 1] for part in loop]]
        elif kind == "RE":
            stage.loop(len(step[2]) - 1)
            stage.loops = [stage.loops[position] for position in step[2]]
        elif kind == "CA":
            stage.host = stage_at(step[2])
            stage.anchor = stage.host.loop(step[3])[-1]
        elif kind in ("CI", "CR"):
            stage.inlined, stage.host = kind == "CI", None
        elif kind == "PR":
            name, _, value = step[3].partition("$")
            if name == "auto_unroll_max_step":
                stage.unroll_limit = max(int(value), 0)
        elif kind == "FFSP":
            stage.split(step[2], 0, [prod([steps[source][4][step[4]] for source in step[3]])], own=False)
        elif kind == "CHR":
            stages.insert(step[1] + 1, _Stage(-1, None))
            stages[step[1] + 1].cache = True
        elif kind == "CHW":
            stages.insert(step[1], _cache_write(stage))
        elif kind == "RF":
            stages.insert(step[1], _factor_reduction(stage, step[2], step[3]))
        elif kind != "SA":
            raise ValueError(f"unknown step {kind!r}")
    return stages


def _cache_write(stage: _Stage) -> _Stage:
    """A new stage takes over the computing, and the old one copies its result."""
    cache = _Stage(_MOST_POSITIONS + stage.source, stage.operation)
    cache.cache = True
    if stage.operation:
        shape = stage.operation.spatial
        copy = Read(cache.source, shape, tuple([((axis, 1.0),) for axis in range(len(shape))]))
        stage.operation = Operation(shape, (), (copy,), cost=1)
    stage.loops, stage.axes = [], 0
    return cache


def _factor_reduction(stage: _Stage, position: int, new_position: int) -> _Stage:
    """A new stage keeps one reduction loop as a spatial one, and the old one sums over it."""
    axis, _, extent, _ = stage.loop(position)[-1]
    loops = stage.loops[:position] + stage.loops[position + 1 :]
    loops.insert(new_position, [[axis, S2, extent, 0]])
    partial = _cache_write(stage)
    partial.loops, partial.axes = loops, len(loops)
    if new_position:
        stage.loop(new_position - 1)
    stage.loops.append([[stage.axes, R2, extent, 0]])
    return partial


def _needed(stage: _Stage, host: _Stage, inside: Dict[int, int], stages: List[_Stage]) -> Dict[int, int]:
    """The extent of each axis of a stage that one iteration of its host needs: bound inference, roughly."""
    if stage is host:
        return inside
    assert stage.operation
    extents = stage.operation.spatial + stage.operation.reduction
    needed = dict(enumerate(extents))
    for consumer in reversed(stages[stages.index(stage) + 1 : stages.index(host) + 1]):
        for read in consumer.operation.reads if consumer.operation else ():
            if read.source == stage.source:
                tile = _needed(consumer, host, inside, stages)
                for axis, terms in enumerate(read.indices):
                    span = 1.0
                    for term, stride in terms:
                        span += stride * (tile.get(term, 1) - 1)
                    if span < extents[axis]:
                        needed[axis] = int(span)
                return needed
    return needed


def _attach(stage: _Stage, host: _Stage, stages: List[_Stage]) -> int:
    """Shrink a stage to what its host needs at a time, and return how often it runs."""
    repeats, inside, passed = host.nest.repeats, {}, False  # type: int, Dict[int, int], bool
    for part in host.parts:
        if passed:
            inside[part[0]] = inside.get(part[0], 1) * part[2]
        else:
            repeats *= part[2]
            passed = part is stage.anchor
    period = prod(inside.values())
    if not 0 < host.nest.guest_period <= period:
        host.nest = host.nest._replace(guest_period=period)
    if stage.tiled:  # its own outer tiles are the host's loops
        return 1
    if stage.operation:
        needed = _needed(stage, host, inside, stages)
        for part in reversed(stage.parts):
            if part[0] in needed:
                part[2] = min(part[2], needed[part[0]])
                needed[part[0]] = -(-needed[part[0]] // part[2])
    return repeats


def _inlined_into(operation: Operation, stages: List[_Stage]) -> List[Operation]:
    sources = [read.source for read in operation.reads]
    direct = [s.operation for s in stages if s.inlined and s.source in sources and s.operation]
    return direct + [deeper for producer in direct for deeper in _inlined_into(producer, stages)]


def _nest(stage: _Stage, stages: List[_Stage]) -> Nest:
    host = stage.host
    repeats = _attach(stage, host, stages) if host else 1
    limit = stage.unroll_limit or (host.nest.unroll_limit if host else 0)
    marked = [1] * 12
    tiles, unrolled, rolled = [], 1, None
    for axis, level, extent, annotation in reversed(stage.parts):
        if extent == 1:
            continue
        marked[annotation] *= extent
        if not stage.tiled and level not in REDUCTION_LEVELS:
            level = S4 if annotation == _VECTORIZE else S3 if annotation == _UNROLL else level
            level = S0 if annotation == _PARALLEL else level
        tiles.append((axis, level, extent))
        if rolled is None and annotation != _VECTORIZE:
            if annotation == _UNROLL or (not annotation and unrolled * extent <= limit):
                unrolled *= extent
            else:
                rolled = (axis, level, 1 if annotation else extent)
    inlined = _inlined_into(stage.operation, stages) if stage.operation else []
    parallel, blocks, threads, virtual = marked[_PARALLEL], marked[_BLOCK], marked[_THREAD], marked[_VIRTUAL_THREAD]
    launches = repeats if parallel > 1 else 0
    if host:
        outer = host.nest
        parallel, blocks = max(parallel, outer.parallel), max(blocks, outer.blocks)
        threads, virtual = max(threads, outer.threads), max(virtual, outer.virtual_threads)
    return Nest(
        stage.operation, tiles, stage.tiled, stage.cache, host is not None, repeats, 0,
        parallel, launches, marked[_VECTORIZE], blocks, threads, virtual, limit, unrolled, rolled or (0, S0, 1),
        sum([operation.cost for operation in inlined]), any(operation.branches for operation in inlined),
    )  # fmt: skip
