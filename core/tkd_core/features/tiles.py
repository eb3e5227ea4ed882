"""Features that say what a schedule does: a row for each loop nest, heaviest first.

Every column is a product of tile factors, most of them held against a limit of the device. None reads an
axis by its position. The columns about memory need the task's description, and are zero without one.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Optional, Sequence, Tuple

import numpy as np

from tkd_core.features.columns import ELEMENT_BYTES, Columns, heaviest_rows, log, shares, used
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Operation
from tkd_core.ir.schedule import LEVELS, R0, R1, R2, REDUCTION_LEVELS, S2, S3, S4, Nest, Schedule

ROWS = 8
_AXES, _BUFFERS, _DIMENSIONS = 10, 3, 5  # the output and the two largest inputs; more axes share the last slot
_NARROW_BYTES = {"float16": 2, "int8": 1, "uint8": 1}
_SCALARS = tuple(name for name in Nest._fields if name not in ("operation", "tiles", "rolled"))
_scalars_of = attrgetter(*_SCALARS)


def _element_bytes(operation: Optional[Operation]) -> int:
    """Give the size of what a nest computes with. One that only stores narrow numbers has computed floats."""
    return _NARROW_BYTES.get(operation.dtype, ELEMENT_BYTES) if operation and operation.reduction else ELEMENT_BYTES


class _Batch:
    """All nests of all programs, as arrays with the nest first."""

    def __init__(self, nests: Sequence[Nest], device: Device) -> None:
        self.device = device
        self.element_bytes = np.array([_element_bytes(nest.operation) for nest in nests])
        self.lanes = np.maximum(device.vector_bytes // self.element_bytes, 1)
        table = np.array([_scalars_of(nest) + nest.rolled for nest in nests], float).reshape(-1, len(_SCALARS) + 3)
        self.of = dict(zip(_SCALARS, table.T))
        self.rolled_axis, self.rolled_level, self.rolled_extent = table.T[-3:]

        tiles = np.fromiter(chain.from_iterable(chain.from_iterable([nest.tiles for nest in nests])), float)
        axis, level, extent = tiles.reshape(-1, 3).T
        owner = np.repeat(np.arange(len(nests)), [len(nest.tiles) for nest in nests])
        slot = ((owner * _AXES + np.minimum(axis, _AXES - 1)) * len(LEVELS) + level).astype(int)
        logs = np.bincount(slot, np.log2(extent), len(nests) * _AXES * len(LEVELS)).reshape(-1, _AXES, len(LEVELS))
        self.factors = np.rint(np.exp2(logs))  # [nest, axis, level]
        self.inside = np.cumprod(self.factors[..., ::-1], axis=2)[..., ::-1]  # extents from a level inwards
        self.level = self.factors.prod(axis=1)
        self.points = self.inside.prod(axis=1)
        self.work = self.points[:, 0] * self.of["repeats"]

        # The outputs that stay live while the innermost reduction runs, and how long they do.
        shallow = self.level[:, R2] == 1
        outer = self.level[:, R0] * self.level[:, R1]
        self.accumulators = self.level[:, S4] * np.where(shallow & (outer > 1), self.level[:, S3], 1)
        self.accumulations = self.level[:, R2] * np.where(shallow | (self.level[:, S3] == 1), outer, 1)


def _loop_columns(batch: _Batch) -> Columns:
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


@lru_cache(maxsize=4096)
def _accesses(operation: Optional[Operation]) -> Tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the strides [buffer, dimension, axis] and sizes, last dimension first, and facts about the operation."""
    strides = np.zeros((_BUFFERS, _DIMENSIONS, _AXES))
    sizes = np.ones((_BUFFERS, _DIMENSIONS))
    sizes[:, 0] = 0  # an absent buffer has no footprint
    if operation is None:
        return strides, sizes, np.zeros(7)
    reads = sorted(operation.reads, key=lambda read: -np.prod(read.shape, dtype=float))[: _BUFFERS - 1]
    reads.sort(key=lambda read: read.packed)
    output = operation.spatial, tuple(((axis, 1.0),) for axis in range(len(operation.spatial)))
    for buffer, (shape, indices) in enumerate([output, *((read.shape, read.indices) for read in reads)]):
        sizes[buffer, 0] = 1
        for dimension, size, terms in zip(range(_DIMENSIONS), shape[::-1], indices[::-1]):
            sizes[buffer, dimension] = size
            for axis, stride in terms:
                strides[buffer, dimension, min(max(axis, 0), _AXES - 1)] = abs(stride)
    contiguous = min(max(len(operation.spatial) - 1, 0), _AXES - 1)
    follows = [strides[buffer, :, contiguous].any() for buffer in (1, 2)]
    gathers = any(not read.packed and strides[1 + n, 1:, contiguous].any() for n, read in enumerate(reads))
    points = np.prod(operation.spatial + operation.reduction, dtype=float)
    return strides, sizes, np.array([points, contiguous, *follows, gathers, operation.cost, operation.branches], float)


def _memory_columns(batch: _Batch, nests: Sequence[Nest]) -> Columns:
    # Hashing an operation is slow, and a batch holds the same few objects again and again.
    operations = {id(nest.operation): nest.operation for nest in nests}
    position = {key: n for n, key in enumerate(operations)}
    which = [position[id(nest.operation)] for nest in nests]
    tables = zip(*map(_accesses, [*operations.values(), None]))
    strides, sizes, facts = (np.stack(table)[which] for table in tables)
    points, contiguous, first_follows, second_follows, gathers, cost, branches = facts.T
    of, device, each = batch.of, batch.device, np.arange(len(nests))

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


def extract(schedules: Sequence[Schedule], device: Device) -> np.ndarray:
    """Compute the features, as [program, nest, column]."""
    nests = [nest for schedule in schedules for nest in schedule.nests]
    counts = [len(schedule.nests) for schedule in schedules]
    batch = _Batch(nests, device)
    share = shares(counts, batch.work)
    columns = [*_loop_columns(batch), *_memory_columns(batch, nests), share, log(share)]
    return heaviest_rows(columns, counts, batch.work, ROWS)
