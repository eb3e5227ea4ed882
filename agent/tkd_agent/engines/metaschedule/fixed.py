"""Schedules for the kernels that are not tuned. This TVM has its own for GPUs, and none for CPUs."""

from __future__ import annotations

import math
import traceback
from contextlib import suppress
from typing import Any, List

from tvm import s_tir

from tkd_agent.engines.common.operators import probes, winograd
from tkd_agent.engines.metaschedule.functions import as_module, blocks_of, position_of, reductions_of, shape_of
from tkd_agent.engines.metaschedule.targets import target_of
from tkd_agent.graph.winograd import BY_PLACES, BY_PLANES, HALF_TRANSFORMED, TRANSFORMED
from tkd_core.hardware.device import Device

_LANES = 16
_WORTH_SHARING = 1 << 12  # points, below which waking the other cores takes longer


def schedule_fixed(function: Any, device: Device) -> Any:
    """Returns the function with a schedule that needs no search."""
    module, blocks = as_module(function), blocks_of(function)
    if device.kind == "gpu":
        from tvm.s_tir import dlight

        rules = (
            dlight.gpu.Matmul,
            dlight.gpu.GEMV,
            dlight.gpu.Reduction,
            dlight.gpu.GeneralReduction,
            dlight.gpu.Fallback,
        )
        with target_of(device):
            with suppress(AssertionError):  # with which a stock rule refuses some integer kernels
                return dlight.ApplyDefaultSchedule(*(rule() for rule in rules))(module)["main"]
            return dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(module)["main"]
    if not blocks:
        return module["main"]
    try:
        schedule = s_tir.Schedule(module, error_render_level="none")
        (_transform if any(block.name_hint == TRANSFORMED for block in blocks) else _by_rows)(schedule, blocks)
    except (LookupError, RuntimeError, TypeError, ValueError):  # slow is better than missing
        traceback.print_exc()
        return module["main"]
    return schedule.mod["main"]


def _extents(schedule: Any, loops: List[Any]) -> List[int]:
    return [int(schedule.get(loop).extent) for loop in loops]


def _by_rows(schedule: Any, blocks: List[Any]) -> None:
    """Each core takes rows of the result, and makes what they need, such as their maxima and their sums."""
    parameters = schedule.mod["main"].params
    for block in blocks:
        written = block.writes[0].source
        readers = [other for other in blocks if any(read.source.same_as(written) for read in other.reads)]
        # What several blocks read is made once, and so is what is broadcast, such as a row's deviation.
        once = len(readers) == 1 and (len(shape_of(written)) > 0 and shape_of(written)[-1] > 1)
        if once and not reductions_of(block) and position_of(written, parameters) is None:
            with suppress(s_tir.ScheduleError):
                schedule.compute_inline(schedule.get_sblock(block.name_hint))
    *others, last = schedule.get_child_blocks(schedule.get_sblock("root"))
    rows, row = _share(schedule, last)
    for block in reversed(others):
        if row is not None and _extents(schedule, schedule.get_loops(block))[: len(rows)] == rows:
            with suppress(s_tir.ScheduleError):
                schedule.compute_at(block, row, preserve_unit_loops=True)
                continue
        _share(schedule, block)
    for block in (*others, last):
        with suppress(s_tir.ScheduleError):
            _in_vectors(schedule, block)


def _share(schedule: Any, block: Any) -> Any:
    """Among the cores. Returns the extents of the loops that they share, and the loop that those become."""
    loops, reductions = schedule.get_loops(block), reductions_of(schedule.get(block))
    extents, spatial = _extents(schedule, loops), len(loops) - reductions
    if spatial < 1:
        return [], None
    rows = (
        spatial if extents[spatial - 1] == 1 or (reductions and _is_along_a_row(schedule.get(block))) else spatial - 1
    )
    if rows < 1:
        return [], None
    row = schedule.fuse(*loops[:rows])
    if math.prod(extents) >= _WORTH_SHARING:
        schedule.parallel(row)
    return extents[:rows], row


def _is_along_a_row(block: Any) -> bool:
    """Its innermost reduction runs along the last axis of what it reads."""
    return any(read.region and read.region[-1].min.same_as(block.iter_vars[-1].var) for read in block.reads)


def _in_vectors(schedule: Any, block: Any) -> None:
    loops, reductions = schedule.get_loops(block), reductions_of(schedule.get(block))
    along = reductions == 0 or _is_along_a_row(schedule.get(block))
    place = len(loops) - 1 - (0 if along else reductions)
    lanes = math.gcd(_extents(schedule, loops[place : place + 1])[0], _LANES) if place >= 0 else 1
    if along and reductions and _extents(schedule, loops[-1:]) == [lanes]:  # it sums one vector's lanes
        return
    if lanes < 4 or schedule.get(loops[place]).kind or len(schedule.get_child_blocks(loops[place])) > 1:
        return
    _, vector = schedule.split(loops[place], [None, lanes])
    if not along:
        schedule.reorder(*loops[place + 1 :], vector)
    elif reductions:  # a sum for each lane, and then their sum
        rank = len(schedule.get(block).iter_vars) - reductions
        partial = schedule.rfactor(vector, rank)
        schedule.vectorize(schedule.get_loops(partial)[-1])
        if len(loops) > reductions:
            schedule.reverse_compute_at(block, schedule.get_loops(partial)[0])
        return
    schedule.vectorize(vector)


def _transform(schedule: Any, blocks: List[Any]) -> None:
    """Winograd's: one tile and one vector of channels at a time, with whatever is fused after it."""
    shapes = {block.name_hint: shape_of(block.writes[0].source) for block in blocks}
    of_input, side = blocks[-1].name_hint in (BY_PLANES, BY_PLACES), shapes[HALF_TRANSFORMED][0]
    materialised = (HALF_TRANSFORMED, "windows") if of_input else (TRANSFORMED, HALF_TRANSFORMED)
    for block in blocks[:-1]:
        if block.name_hint not in materialised:
            schedule.compute_inline(schedule.get_sblock(block.name_hint))
    *outer, c = schedule.get_loops(schedule.get_sblock(blocks[-1].name_hint))
    if of_input:
        plane, *places = reversed(outer) if BY_PLACES in shapes else outer
        i, j = schedule.split(plane, [side, side])
    else:
        (y, i), (x, j) = (schedule.split(loop, [None, side]) for loop in outer[1:])
        places = [outer[0], y, x]
    vectors, lanes = schedule.split(c, [None, math.gcd(shapes[HALF_TRANSFORMED][-1], winograd.LANES)])
    schedule.reorder(*places, vectors, i, j, lanes)
    for name in materialised:
        block = schedule.get_sblock(name)
        schedule.compute_at(block, vectors, preserve_unit_loops=True)
        own = schedule.get_loops(block)[len(places) + 1 :]
        schedule.vectorize(own[-1])
        if name != "windows":
            schedule.unroll(own[1 if name == TRANSFORMED else 0])
    for loop in (i, j) if of_input else ():
        schedule.unroll(loop)
    schedule.vectorize(lanes)
    schedule.parallel(schedule.fuse(*places))


def schedule_probe(function: Any, device: Device) -> Any:
    """Gives each core, or thread, one index of a probe's first axis, and keeps its sums in registers."""
    schedule, on_gpu = s_tir.Schedule(as_module(function)), device.kind == "gpu"
    result = schedule.get_sblock("result")
    worker, *inner = schedule.get_loops(result)
    if on_gpu:
        block, worker = schedule.split(worker, [None, probes.GPU_THREADS])
    if reductions_of(schedule.get(result)):
        row, lane, turn = inner
        schedule.reverse_compute_at(schedule.cache_write(result, 0, "local"), worker)
        schedule.reorder(turn, row, lane)
        schedule.unroll(row)
        (schedule.unroll if on_gpu else schedule.vectorize)(lane)
    elif not on_gpu:
        schedule.vectorize(inner[-1])
    if on_gpu:
        schedule.bind(block, "blockIdx.x")
        schedule.bind(worker, "threadIdx.x")
    else:
        schedule.parallel(worker)
    if reductions_of(schedule.get(result)):
        schedule.decompose_reduction(result, turn)
    return schedule.mod["main"]
