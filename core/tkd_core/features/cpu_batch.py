"""All loop nests of some CPU programs as arrays, with how they index their buffers."""

from __future__ import annotations

from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Optional, Sequence, Tuple

import numpy as np

from tkd_core.features.columns import ELEMENT_BYTES
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Operation
from tkd_core.ir.schedule import LEVELS, R0, R1, R2, S3, S4, Nest

AXES, _BUFFERS, _DIMENSIONS = 10, 3, 5  # the output and the two largest inputs; more axes share the last slot
_NARROW_BYTES = {"float16": 2, "int8": 1, "uint8": 1}
_SCALARS = tuple(name for name in Nest._fields if name not in ("operation", "tiles", "rolled"))
_scalars_of = attrgetter(*_SCALARS)


def _element_bytes(operation: Optional[Operation]) -> int:
    """Give the size of what a nest computes with. One that only stores narrow numbers has computed floats."""
    return _NARROW_BYTES.get(operation.dtype, ELEMENT_BYTES) if operation and operation.reduction else ELEMENT_BYTES


@lru_cache(maxsize=4096)
def _accesses(operation: Optional[Operation]) -> Tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the strides [buffer, dimension, axis] and sizes, last dimension first, and facts about the operation."""
    strides = np.zeros((_BUFFERS, _DIMENSIONS, AXES))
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
                strides[buffer, dimension, min(max(axis, 0), AXES - 1)] = abs(stride)
    contiguous = min(max(len(operation.spatial) - 1, 0), AXES - 1)
    follows = [strides[buffer, :, contiguous].any() for buffer in (1, 2)]
    gathers = any(not read.packed and strides[1 + n, 1:, contiguous].any() for n, read in enumerate(reads))
    points = np.prod(operation.spatial + operation.reduction, dtype=float)
    return strides, sizes, np.array([points, contiguous, *follows, gathers, operation.cost, operation.branches], float)


class Batch:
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
        slot = ((owner * AXES + np.minimum(axis, AXES - 1)) * len(LEVELS) + level).astype(int)
        logs = np.bincount(slot, np.log2(extent), len(nests) * AXES * len(LEVELS)).reshape(-1, AXES, len(LEVELS))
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

        # Hashing an operation is slow, and a batch holds the same few objects again and again.
        operations = {id(nest.operation): nest.operation for nest in nests}
        position = {key: n for n, key in enumerate(operations)}
        which = [position[id(nest.operation)] for nest in nests]
        tables = zip(*map(_accesses, [*operations.values(), None]))
        self.strides, self.sizes, self.facts = (np.stack(table)[which] for table in tables)

        # The loops in their order, as [nest, loop] from the inside out. A nest with fewer has extents of 1 at the end.
        place = np.arange(len(owner)) - np.searchsorted(owner, owner)
        shape = len(nests), int(place.max(initial=0)) + 1
        self.loop_axes, self.loop_extents = np.zeros(shape, int), np.ones(shape)
        self.loop_axes[owner, place], self.loop_extents[owner, place] = np.clip(axis, 0, AXES - 1), extent
