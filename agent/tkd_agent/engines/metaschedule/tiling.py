"""A Tiling as a schedule. It makes the loops that its steps describe."""

from __future__ import annotations

import math
from typing import Any, Dict, List, Sequence

from tvm import s_tir, tirx

from tkd_agent.engines.metaschedule.packing import PACKING
from tkd_agent.search.spaces.cpu.tilings import Staging, Tiling, Tilings

_COPY_LANES = 16
_STACK_ELEMENTS = 1 << 16  # in a block of sums that a thread keeps on its stack


def apply_tiling(module: Any, names: Dict[int, str], space: Tilings, tiling: Tiling) -> Any:
    """`names` are those of the operations' blocks."""
    schedule, rank, last = s_tir.Schedule(module), space.rank, len(space.computation) - 1
    blocks = {position: schedule.get_sblock(name) for position, name in names.items()}
    staged = [] if tiling.staging == Staging.INLINE else [read.source for read in space.padded]
    for position in sorted(blocks.keys() - {space.position, last, *staged}):
        schedule.compute_inline(blocks[position])
    main, output = blocks[space.position], blocks[last]
    if space.position == last:
        output = schedule.cache_write(main, 0, "global")
    if math.prod(math.prod(factors[2:]) for factors in tiling.factors[:rank]) <= _STACK_ELEMENTS:
        schedule.set_scope(main, 0, "local")
    _pack(schedule, main, tiling, rank)

    splits = [schedule.split(loop, list(factors)) for loop, factors in zip(schedule.get_loops(main), tiling.factors)]
    (s0, s1, s2, s3), (r0, r1) = zip(*splits[:rank]), zip(*splits[rank:])
    schedule.reorder(*s0, *s1, *r0, *s2, *r1, *s3)
    schedule.reverse_compute_at(output, s1[-1], preserve_unit_loops=True)
    places = {Staging.FIRST_LEVEL: s0[-1], Staging.SECOND_LEVEL: s1[-1], Staging.REDUCTION: r0[-1]}
    for position in staged:
        if tiling.staging in places:
            schedule.compute_at(blocks[position], places[tiling.staging], preserve_unit_loops=True)
        *outer, row = schedule.get_loops(blocks[position])
        run = int(schedule.get(row).extent)
        _vectorize(schedule, row, run if run < _COPY_LANES else math.gcd(run, _COPY_LANES))
        if tiling.staging == Staging.WHOLE and outer:
            schedule.parallel(schedule.fuse(*outer[:2]))

    _vectorize(schedule, s3[-1], space.vector(tiling))
    _vectorize(schedule, schedule.get_loops(output)[-1], space.vector(tiling))
    shared = schedule.fuse(*(s0 + s1)[: space.parallel(tiling)[0]])
    schedule.parallel(shared)
    schedule.annotate(shared, "pragma_auto_unroll_max_step", space.unroll_limit(tiling))
    schedule.annotate(shared, "pragma_unroll_explicit", 1)
    schedule.decompose_reduction(main, r0[0])
    return schedule


def _vectorize(schedule: Any, loop: Any, lanes: int) -> None:
    schedule.vectorize(schedule.split(loop, [None, lanes])[1])


def _pack(schedule: Any, main: Any, tiling: Tiling, rank: int) -> None:
    """Lays the weights out in the order in which the loops read them, as MetaSchedule's RewriteLayout would."""
    function, block = schedule.mod["main"], schedule.get(main)
    for free in function.attrs.get("layout_free_buffers", []):
        ((operand, read),) = (each for each in enumerate(block.reads) if each[1].source.same_as(function.params[free]))
        dimensions = {
            axis: dimension
            for dimension, span in enumerate(read.region)
            for axis, variable in enumerate(block.iter_vars)
            if variable.var.same_as(span.min)
        }
        order = _packed_order(tiling, rank, sorted(dimensions))

        def packed(*at: Any) -> List[Any]:
            return [at[dimensions[axis]] // inner % extent for axis, inner, extent in order]  # noqa: B023

        schedule.annotate(schedule.cache_read(main, operand, "global"), PACKING, True)
        index_map = tirx.IndexMap.from_func(packed, ndim=len(read.region))
        schedule.transform_layout(main, ("read", operand), index_map, assume_injective_transform=True)


def _packed_order(tiling: Tiling, rank: int, axes: Sequence[int]) -> List[Sequence[int]]:
    """The loops over `axes`, outermost first: each one's axis, its step along that axis, and its extent."""
    levels = (False, 0), (False, 1), (True, 0), (False, 2), (True, 1), (False, 3)
    loops = [(axis, level) for reduces, level in levels for axis in axes if (axis >= rank) == reduces]
    order = [(axis, math.prod(tiling.factors[axis][level + 1 :]), tiling.factors[axis][level]) for axis, level in loops]
    return [loop for loop in order if loop[2] > 1]
