"""Features that say what a schedule does: a row for each loop nest, heaviest first.

Every column is a product of tile factors, most of them held against a limit of the device. None reads an
axis by its position. The columns about memory need the task's description, and are zero without one.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from tkd_core.features.columns import Columns, heaviest_rows, log, shares, used
from tkd_core.features.cpu_batch import Batch
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import R1, R2, REDUCTION_LEVELS, S2, S3, S4, Schedule

ROWS = 8


def _loop_columns(batch: Batch) -> Columns:
    of, device = batch.of, batch.device
    vector, body = of["vector"], batch.points / batch.of["vector"][:, None]
    registers = batch.accumulators / vector * np.ceil(vector / batch.lanes)
    return [
        np.ones_like(vector), of["tiled"], of["cache"], of["attached"],
        *log(batch.level).T, log(batch.work) / 2, log(of["repeats"]),
        of["guest_period"] > 0, log(np.maximum(of["guest_period"], 1)),
        log(of["parallel"] / device.cores), used(of["parallel"], device.cores), log(1 + of["launches"]),
        log(vector / batch.lanes), used(vector, batch.lanes), vector > 1, vector % batch.lanes == 0,
        log(batch.accumulators), log(batch.accumulations), log(registers / device.registers),
        np.minimum(registers / device.registers, 2), registers < device.registers,
        log(1 + of["unroll_limit"]), *(body[:, level] <= of["unroll_limit"] for level in (S4, R2, S3)),
        log(of["blocks"]), log(of["virtual_threads"]), log(of["threads"] / device.max_threads),
        used(of["threads"], device.warp),
    ]  # fmt: skip


def _memory_columns(batch: Batch) -> Columns:
    points, contiguous, first_follows, second_follows, gathers, cost, branches = batch.facts.T
    of, device, strides, sizes, each = batch.of, batch.device, batch.strides, batch.sizes, np.arange(len(points))

    spans = np.minimum(1 + strides @ (batch.inside[:, None] - 1), sizes[..., None])  # [nest, buffer, dimension, level]
    footprints = spans.prod(axis=2)
    total = np.maximum(footprints.sum(axis=1), 1)
    reuse = batch.points / total

    def reuse_within(cache_bytes: int) -> np.ndarray:
        return np.where(total * batch.element_bytes[:, None] <= cache_bytes, reuse, reuse[:, S4:]).max(axis=1)

    # LLVM vectorises a long contiguous loop whether or not the schedule asks for it.
    run = batch.factors[each, contiguous.astype(int)]
    width = run[:, S4] / np.ceil(run[:, S4] / batch.lanes)
    loads = sum(
        footprints[:, buffer, S4] / np.where(follows > 0, width, 1)
        for buffer, follows in ((1, first_follows), (2, second_follows))
    )
    vectors = batch.level[:, S4] / width
    columns = [
        np.ones_like(points), log(1 + cost), branches, log(1 + of["inlined_cost"]), of["inlined_branches"],
        log(batch.work / np.maximum(points, 1)), gathers, first_follows, second_follows,
        *(log(total[:, level] * batch.element_bytes / device.l1_bytes) for level in (S4, R2, S3, R1, S2)),
        *(log(reuse[:, level]) for level in (S4, R2, S3, R1)),
        log(reuse_within(device.l1_bytes)), log(reuse_within(device.l2_bytes)),
        log(run[:, S4] / batch.lanes), used(run[:, S4], batch.lanes), log(run[:, S3]),
        log(vectors / device.registers), np.minimum(loads / vectors, 3),
        *(log(np.maximum(spans[:, buffer, 0, level], 1)) for buffer in (0, 1) for level in (R2, R1)),
        log(of["unrolled"]), log(batch.rolled_extent), batch.rolled_axis == contiguous,
        np.isin(batch.rolled_level, REDUCTION_LEVELS), batch.rolled_level == S4,
    ]  # fmt: skip
    return [column * (points > 0) for column in columns]


def extract(
    schedules: Sequence[Schedule], device: Device, more: Callable[[Batch], Columns] = lambda _: []
) -> np.ndarray:
    """Compute the features, as [program, nest, column]. A larger set gives `more` columns."""
    counts = [len(schedule.nests) for schedule in schedules]
    batch = Batch([nest for schedule in schedules for nest in schedule.nests], device)
    share = shares(counts, batch.work)
    columns = [*_loop_columns(batch), *_memory_columns(batch), *more(batch), share, log(share)]
    return heaviest_rows(columns, counts, batch.work, ROWS)
