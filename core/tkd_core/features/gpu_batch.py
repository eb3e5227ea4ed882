"""All kernels of some GPU programs as arrays, with how much of each buffer their tiles reach."""

from __future__ import annotations

from functools import lru_cache
from itertools import chain
from typing import Optional, Sequence, Tuple

import numpy as np

from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Operation
from tkd_core.ir.schedule import LEVELS, R1, R2, S1, S2, S3, S4, Kernel

AXES, _DIMENSIONS = 9, 5  # more axes share the last slot
OUTPUT, INPUTS = 0, slice(1, 3)  # of the three buffers


@lru_cache(maxsize=4096)
def _buffers(operation: Optional[Operation]) -> Tuple[np.ndarray, np.ndarray, Tuple[int, ...]]:
    """Give the strides [buffer, dimension, axis] and sizes, last dimension first, and the two inputs' sources."""
    strides, sizes = np.zeros((3, _DIMENSIONS, AXES)), np.ones((3, _DIMENSIONS))
    if operation is None:
        return strides, sizes, (-1, -1)
    last = len(operation.spatial) - 1
    reads = sorted(operation.reads, key=lambda read: -np.prod(read.shape, dtype=float))[:2]
    # First the input that neighbouring threads read different elements of.
    reads.sort(key=lambda read: all(axis != last for index in read.indices for axis, _ in index))
    output = operation.spatial, tuple(((axis, 1.0),) for axis in range(last + 1))
    for buffer, (shape, indices) in enumerate([output, *((read.shape, read.indices) for read in reads)]):
        for dimension, size, terms in zip(range(_DIMENSIONS), shape[::-1], indices[::-1]):
            sizes[buffer, dimension] = min(max(size, 1), 1 << 31)
            for axis, stride in terms:
                strides[buffer, dimension, min(max(axis, 0), AXES - 1)] = min(abs(stride), 1 << 16)
    missing = (-1,) * (2 - len(reads))
    return strides, sizes, tuple(read.source for read in reads) + missing


class Batch:
    """This holds what the columns are computed from. Each array has the kernel as its first axis."""

    def __init__(self, kernels: Sequence[Kernel], device: Device) -> None:
        self.device = device
        launches = [(kernel.blocks, kernel.threads, kernel.unroll_limit, kernel.stages) for kernel in kernels]
        self.blocks, self.threads, self.unroll_limit, self.stages = np.array(launches, float).reshape(-1, 4).T

        tiles = np.fromiter(chain.from_iterable(chain.from_iterable([kernel.tiles for kernel in kernels])), float)
        axis, level, extent = tiles.reshape(-1, 3).T
        counts = np.array([len(kernel.tiles) for kernel in kernels], int)
        slot = (np.repeat(np.arange(len(kernels)), counts) * AXES + np.minimum(axis, AXES - 1)) * len(LEVELS) + level
        logs = np.bincount(slot.astype(int), np.log2(extent), len(kernels) * AXES * len(LEVELS))
        self.factors = np.rint(np.exp2(logs)).reshape(-1, AXES, len(LEVELS))  # [kernel, axis, level]
        self.inside = np.cumprod(self.factors[..., ::-1], axis=2)[..., ::-1]  # extents from a level inwards
        self.level = self.factors.prod(axis=1)
        self.tiled = counts > 0
        self.accumulators = self.level[:, S1] * self.level[:, S3] * self.level[:, S4]
        self.step = self.accumulators * self.level[:, R1] * self.level[:, R2]  # a thread's work between two barriers

        operations = {kernel.operation: None for kernel in kernels}
        position = {operation: n for n, operation in enumerate(operations)}
        which = [position[kernel.operation] for kernel in kernels]
        strides, sizes, sources = zip(*map(_buffers, [*operations, None]))
        self.strides, self.sizes = np.stack(strides)[which], np.stack(sizes)[which]
        self.described = self.strides.any(axis=(1, 2, 3))
        vectors = [kernel.fetch_vectors.get(source, 1) for kernel, n in zip(kernels, which) for source in sources[n]]
        self.vectors = np.array(vectors, float).reshape(-1, 2)

        # What a block keeps in shared memory, which is packed; and the output's own sizes.
        self.block_spans = self.spans(self.factors[..., S1] * self.factors[..., S2] * self.inside[..., R1])
        self.fetched = self.block_spans[:, INPUTS].prod(axis=2)
        self.stored_sizes = np.concatenate([self.sizes[:, :1], self.block_spans[:, INPUTS]], axis=1)
        self.loads = {level: self._loads(level) for level in (R1, S3, R2, S4)}

    def spans(self, tile: np.ndarray) -> np.ndarray:
        """Say how far a tile of [kernel, axis] extents reaches, as [kernel, buffer, dimension]."""
        return np.minimum(np.floor(1 + (self.strides @ (tile - 1)[:, None, :, None])[..., 0]), self.sizes)

    def _loads(self, level: int) -> np.ndarray:
        """Count the distinct elements of each input that one thread reads, from a level inwards."""
        tile, moves = self.inside[..., level], self.strides[:, INPUTS] > 0
        touched = np.exp2((moves @ np.log2(tile)[:, None, :, None])[..., 0])  # a stride leaves gaps in a span
        copies = np.exp2((moves.any(axis=2) @ np.log2(self.factors[..., S1, None]))[..., 0])
        return np.rint(np.minimum(self.spans(tile)[:, INPUTS], touched).prod(axis=2) * copies)
