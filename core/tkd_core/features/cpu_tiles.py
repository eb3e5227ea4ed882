"""`tiles`, and what the order of a nest's loops does: which buffer stays in which cache, and which core reads it.

Good programs of one task mostly have alike tiles, and differ in this.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from tkd_core.features import tiles
from tkd_core.features.columns import Columns, log
from tkd_core.features.cpu_batch import AXES, Batch
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import S4, Schedule

_LINE, _PAGE = 64, 4096  # bytes; addresses a page apart meet in one set of the first cache
_OUTPUT, _ACTIVATIONS, _WEIGHTS = range(3)


def _touched(batch: Batch, extents: np.ndarray) -> np.ndarray:
    """Count the bytes that the loops reach from the innermost to each one, as [nest, buffer, loop].

    Activations come in whole lines. Weights are packed, and so waste none.
    """
    own = batch.loop_axes[:, None, :] == np.arange(AXES)[:, None]
    tile = np.cumprod(np.where(own, extents[:, None, :], 1), axis=2)  # [nest, axis, loop]
    spans = np.minimum(1 + batch.strides @ (tile[:, None] - 1), batch.sizes[..., None])
    element = batch.element_bytes[:, None, None]
    runs, rows = spans[:, :, 0] * element, batch.sizes[:, :, :1] * element
    runs[:, :_WEIGHTS] = np.minimum(np.ceil(runs / _LINE) * _LINE, rows)[:, :_WEIGHTS]
    return runs * spans[:, :, 1:].prod(axis=2)


def _one_core(batch: Batch) -> np.ndarray:
    """Give the loops' extents for one core, which has a run of the outermost ones."""
    outside = np.cumprod(batch.loop_extents[:, ::-1], axis=1)[:, ::-1] / batch.loop_extents
    cores = np.minimum(batch.device.cores, batch.of["parallel"] * (batch.of["repeats"] == 1)).clip(min=1)
    return batch.loop_extents / np.clip(cores[:, None] / outside, 1, batch.loop_extents)


def _order_columns(batch: Batch) -> Columns:
    device, extents = batch.device, _one_core(batch)
    each, last = np.arange(len(extents)), extents.shape[1] - 1
    touched, points = _touched(batch, extents), np.cumprod(extents, axis=1)
    vectors = points / batch.lanes[:, None]

    columns: Columns = []
    for cache in (device.l1_bytes / 2, device.l1_bytes, device.l2_bytes / 4, device.l2_bytes):
        # The first loop whose data overflow still reuses what its turns share.
        loop = np.minimum((touched.sum(axis=1) <= cache).sum(axis=1), last)
        traffic = touched[each, :, loop] / vectors[each, loop, None]
        columns += [*log(traffic + 1 / 64).T, np.minimum(traffic.sum(axis=1) / _LINE, 2)]

    mine, whole = touched[..., last], _touched(batch, batch.loop_extents)[..., last]
    columns += [*log(1 + mine / device.l1_bytes).T, *((1 + mine) / (1 + whole)).T]
    columns += list(np.minimum(mine / vectors[:, last, None] / 4, 2).T)

    # Past the register tile and the reduction, the first loop that goes over a buffer again, and what lies between.
    beyond = points[:, 1:] > (batch.accumulators * batch.accumulations)[:, None]
    for buffer in (_ACTIVATIONS, _WEIGHTS):
        again = beyond & (extents[:, 1:] > 1) & (np.diff(touched[:, buffer], axis=1) == 0)
        again = np.column_stack([again, np.ones(len(each), bool)])
        loop = again.argmax(axis=1)
        turns = np.column_stack([extents[:, 1:], np.ones(len(each))])
        between = touched[each, :, loop]
        columns += [log(turns[each, loop]), log(np.where(again, turns, 1).prod(axis=1)), log(vectors[each, loop]) / 2]
        columns += [log(1 + 4 * size / device.l1_bytes) for size in (between[:, buffer], between.sum(axis=1))]
    return columns


def _register_columns(batch: Batch) -> Columns:
    """Describe a register tile's rows, each of which is a stream of its own, and what the tile costs to store."""
    contiguous = batch.facts[:, 1].astype(int)
    tile = batch.factors[..., S4]
    width = tile[np.arange(len(tile)), contiguous]
    rows, vectors = batch.level[:, S4] / width, np.ceil(width / batch.lanes)
    pitches = (batch.sizes[:, :_WEIGHTS, 0] * batch.element_bytes[:, None]).clip(1, 2.0**40).astype(int)
    crowding = rows[:, None] * np.gcd(pitches, _PAGE) / _PAGE
    spare = batch.device.registers - rows * vectors - np.minimum(rows, vectors)
    return [
        log(rows), log(vectors), 1 / rows, 1 / vectors, np.minimum(rows * vectors / 8, 1), np.clip(spare / 4, -2, 2),
        (tile > 1).sum(axis=1) / 4, *np.minimum(crowding / 8, 2).T, np.minimum(8 / batch.accumulations, 2),
        log(batch.lanes), log(np.full(len(rows), batch.device.registers / 16)),
    ]  # fmt: skip


def _columns(batch: Batch) -> Columns:
    described = batch.facts[:, 0] > 0
    with np.errstate(all="ignore"):  # a damaged record's numbers may overflow
        return [column * described for column in (*_order_columns(batch), *_register_columns(batch))]


def extract(schedules: Sequence[Schedule], device: Device) -> np.ndarray:
    """Compute the features, as [program, nest, column]."""
    return tiles.extract(schedules, device, _columns)
