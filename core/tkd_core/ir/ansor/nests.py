"""The loop nests of one program of a sketch."""

from __future__ import annotations

from math import prod
from typing import Dict, List

from tkd_core.ir.ansor.sketch import BLOCK, PARALLEL, THREAD, UNROLL, VECTORIZE, VIRTUAL_THREAD, Sketch, Stage
from tkd_core.ir.computation import Operation
from tkd_core.ir.schedule import REDUCTION_LEVELS, S0, S3, S4, Nest

_ANNOTATIONS = 12  # that Ansor has

_Nests = Dict[Stage, Nest]


def make_nests(sketch: Sketch, extents: List[int]) -> List[Nest]:
    """Give a nest for each stage that is not inlined, consumers first."""
    nests: _Nests = {}
    extents = extents.copy()  # attached stages shrink
    for stage in sketch.live:
        nests[stage] = _nest(stage, sketch.stages, extents, nests)
    return list(nests.values())


def _needed(stage: Stage, host: Stage, inside: Dict[int, int], stages: List[Stage]) -> Dict[int, int]:
    """Give the extent of each axis of a stage that one iteration of its host needs. It is bound inference, roughly."""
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
                        span += abs(stride) * (tile.get(term, 1) - 1)
                    if span < extents[axis]:
                        needed[axis] = int(span)
                return needed
    return needed


def _attach(stage: Stage, host: Stage, stages: List[Stage], extents: List[int], nests: _Nests) -> int:
    """Shrink a stage to what its host needs at a time, and return how often it runs."""
    repeats, passed = nests[host].repeats, False
    inside: Dict[int, int] = {}  # by axis, the extents of the host's loops inside the stage's anchor
    for part in host.parts:
        axis, _, slot, _ = part
        if passed:
            inside[axis] = inside.get(axis, 1) * extents[slot]
        else:
            repeats *= extents[slot]
            passed = part is stage.anchor
    period = prod(inside.values())
    if not 0 < nests[host].guest_period <= period:
        nests[host] = nests[host]._replace(guest_period=period)
    if stage.tiled:  # its own outer tiles are the host's loops
        return 1
    if stage.operation:
        needed = _needed(stage, host, inside, stages)
        for axis, _, slot, _ in reversed(stage.parts):
            if axis in needed:
                extents[slot] = min(extents[slot], needed[axis])
                needed[axis] = -(-needed[axis] // extents[slot])
    return repeats


def _inlined_into(operation: Operation, stages: List[Stage]) -> List[Operation]:
    sources = [read.source for read in operation.reads]
    direct = [s.operation for s in stages if s.inlined and s.source in sources and s.operation]
    return direct + [deeper for producer in direct for deeper in _inlined_into(producer, stages)]


def _nest(stage: Stage, stages: List[Stage], extents: List[int], nests: _Nests) -> Nest:
    host = stage.host
    repeats = _attach(stage, host, stages, extents, nests) if host else 1
    limit = stage.unroll_limit or (nests[host].unroll_limit if host else 0)
    marked = [1] * _ANNOTATIONS  # the product of the extents that have each
    tiles, unrolled, rolled = [], 1, None
    for axis, level, slot, annotation in reversed(stage.parts):
        extent = extents[slot]
        marked[annotation] *= extent
        if extent == 1:
            continue
        if not stage.tiled and level not in REDUCTION_LEVELS:
            level = S4 if annotation == VECTORIZE else S3 if annotation == UNROLL else level
            level = S0 if annotation == PARALLEL else level
        tiles.append((axis, level, extent))
        if rolled is None and annotation != VECTORIZE:
            if annotation == UNROLL or (not annotation and unrolled * extent <= limit):
                unrolled *= extent
            else:
                rolled = (axis, level, 1 if annotation else extent)
    inlined = _inlined_into(stage.operation, stages) if stage.operation else []
    parallel, blocks, threads, virtual = marked[PARALLEL], marked[BLOCK], marked[THREAD], marked[VIRTUAL_THREAD]
    launches = repeats if parallel > 1 else 0
    if host:
        outer = nests[host]
        parallel, blocks = max(parallel, outer.parallel), max(blocks, outer.blocks)
        threads, virtual = max(threads, outer.threads), max(virtual, outer.virtual_threads)
    return Nest(
        stage.operation, tiles, stage.tiled, stage.cache, host is not None, repeats, 0,
        parallel, launches, marked[VECTORIZE], blocks, threads, virtual, limit, unrolled, rolled or (0, S0, 1),
        sum([operation.cost for operation in inlined]), any(operation.branches for operation in inlined),
    )  # fmt: skip
