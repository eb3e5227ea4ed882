"""`tiles` for a GPU: a row for each kernel, heaviest first.

No column belongs to an axis. Their order shows only where the hardware feels it: in what is contiguous, in which
threads are neighbours, and in which loops are innermost.
"""

from __future__ import annotations

import re
from itertools import chain
from typing import List, Sequence, Tuple

import numpy as np

from tkd_core.features.columns import ELEMENT_BYTES, Columns, heaviest_rows, log, shares, used
from tkd_core.features.gpu_batch import AXES, INPUTS, OUTPUT, Batch
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import R0, R1, R2, S1, S2, S3, S4, Schedule

ROWS = 4
_BANKS, _SECTOR = 32, 8  # in elements: of shared memory, and of one transfer from global memory
_THREAD_REGISTERS, _SPARE_REGISTERS, _RESIDENT_BLOCKS = 255, 24, 32
_REPORTED_SPARE = 48  # what fits ptxas's reports. The features keep the guess that their models were trained on
_THREAD_LEVELS = np.array([S4, R2, S3, R1, R0])  # a thread's loops, from the inside out
_COMPILER_UNROLLS = 128, 1024  # two guesses at how far the GPU's compiler goes on where TVM stops
_PIPELINE = re.compile(r"software_pipeline_stage\$.*?(\d{1,3})\]")
_UNTILED_WORK = 32  # a thread that only moves memory costs about as much as this many multiply-adds


def _runs(spans: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Count contiguous elements. A dimension joins the next while the tile covers it whole."""
    whole = np.cumprod(spans[..., :-1] >= sizes[..., :-1], axis=-1)
    return spans[..., 0] * np.where(whole, spans[..., 1:], 1).prod(axis=-1)


def launch_columns(batch: Batch) -> Columns:
    """Describe how a kernel's blocks and threads fill the device."""
    device, blocks, threads = batch.device, batch.blocks, batch.threads
    return [
        np.ones_like(blocks), batch.tiled, (batch.stages > 1) & ~batch.tiled,
        log(threads), log(np.ceil(threads / device.warp)), used(threads, device.warp), threads % device.warp == 0,
        log(blocks / device.multiprocessors), used(blocks, device.multiprocessors), log(1 + batch.unroll_limit),
    ]  # fmt: skip


def tile_columns(batch: Batch) -> Columns:
    """Describe the extents of each tiling level, and the accumulators that they need."""
    level, accumulators, step = batch.level, batch.accumulators, batch.step
    return [
        *log(level[:, [S1, R0, R1, S3, R2, S4]]).T, log(level[:, S1] * level[:, S4]), log(level[:, S3] * level[:, S4]),
        *log(batch.factors.max(axis=1)[:, [S4, R2, S3, R1]]).T,
        *((batch.factors > 1).sum(axis=1)[:, [S1, S4, R2, S3, R1]] / 4).T,
        log(accumulators), log(step / accumulators), log(step),
        log(batch.threads * accumulators), log(level[:, R0] * step / accumulators),
        np.minimum(accumulators / _THREAD_REGISTERS, 2),
        np.minimum(accumulators * batch.threads / batch.device.block_registers, 2),
    ]  # fmt: skip


def unrolling_columns(batch: Batch) -> Columns:
    """Describe where unrolling stops. It goes from the inside out, and always covers virtual threads."""
    level, limit, step, each = batch.level, batch.unroll_limit, batch.step, np.arange(len(batch.step))
    loops = batch.factors[:, ::-1][..., _THREAD_LEVELS].transpose(0, 2, 1).reshape(-1, len(_THREAD_LEVELS) * AXES)
    bodies = np.cumprod(loops, axis=1) * level[:, S1, None]
    columns = [step / level[:, R1] <= limit, step <= limit, bodies[:, -1] <= limit]
    for largest in (np.zeros_like(limit), limit, *(np.maximum(limit, guess) for guess in _COMPILER_UNROLLS)):
        rolled = (bodies > largest[:, None]) & (loops > 1)
        rolled[:, -1] = True
        first = rolled.argmax(axis=1)
        extent, its_level = loops[each, first], _THREAD_LEVELS[first // AXES]
        # A spatial loop that stays a loop indexes the accumulators, which then cannot be registers.
        indexed = (its_level == S4) | ((its_level >= S3) & (level[:, S3] > 1))
        columns += [log(extent), log(bodies[each, first] / extent), (its_level == S4) | (its_level == S3), indexed]
    return columns


def _registers(batch: Batch, spare: int = _SPARE_REGISTERS) -> np.ndarray:
    """Estimate a thread's registers. Only ptxas knows the true number."""
    return np.minimum(batch.accumulators + batch.loads[S4].sum(axis=1) + spare, _THREAD_REGISTERS)


def _lanes(batch: Batch) -> np.ndarray:
    return np.ceil(batch.threads / batch.device.warp) * batch.device.warp


def _buffer_copies(schedule: Schedule) -> int:
    """From sm_80 on, MetaSchedule may fetch ahead, and then keeps a copy of each shared buffer for every stage."""
    stages = (_PIPELINE.match(str(step[3])) for step in schedule.steps if step[0] == "PR")
    return 1 + max((int(found[1]) for found in stages if found), default=0)


def demands(schedule: Schedule, device: Device) -> List[Tuple[int, int, int]]:
    """Estimate each float32 kernel's threads, registers a thread and shared bytes, as `likely_to_launch` does."""
    batch = Batch(schedule.kernels, device)
    columns = (
        batch.threads,
        _registers(batch, _REPORTED_SPARE),
        batch.fetched.sum(axis=1) * ELEMENT_BYTES * _buffer_copies(schedule),
    )
    return [(int(threads), int(registers), int(shared)) for threads, registers, shared in zip(*columns)]


def likely_to_launch(schedules: Sequence[Schedule], device: Device, element_bytes: int = ELEMENT_BYTES) -> np.ndarray:
    """Say which programs seem to fit the device's limits.

    Their steps give threads and vectors exactly, and shared memory and registers roughly.
    """
    programs = [schedule.kernels for schedule in schedules]
    batch = Batch(list(chain.from_iterable(programs)), device)
    owners = np.repeat(np.arange(len(programs)), list(map(len, programs)))
    copies = np.array(list(map(_buffer_copies, schedules)))[owners]
    shared, registers = batch.fetched.sum(axis=1) * element_bytes * copies, _registers(batch, _REPORTED_SPARE)
    crowded = (registers * _lanes(batch) > device.block_registers) | (registers >= _THREAD_REGISTERS)
    hungry = crowded | (shared > device.shared_bytes)
    too_wide = batch.vectors.max(axis=1) * element_bytes > device.vector_bytes
    too_large = (batch.threads > device.max_threads) | ((hungry | too_wide) & batch.tiled)
    return np.bincount(owners, too_large, len(programs)) == 0


def occupancy_columns(batch: Batch) -> Columns:
    """Describe how many blocks a multiprocessor holds at once, and what limits that."""
    device, accumulators = batch.device, batch.accumulators
    shared = batch.fetched.sum(axis=1) * ELEMENT_BYTES
    live = {level: accumulators + loads.sum(axis=1) for level, loads in batch.loads.items()}
    registers, lanes = _registers(batch), _lanes(batch)
    limits = device.resident_threads / lanes, device.resident_shared_bytes / shared
    resident = np.floor(np.minimum.reduce([*limits, device.resident_registers / (registers * lanes)]))
    resident = resident.clip(1, _RESIDENT_BLOCKS)
    queued = batch.blocks / device.multiprocessors
    occupancy = np.minimum(resident, np.ceil(queued)) * lanes / device.resident_threads
    return [
        log(shared / device.shared_bytes), np.minimum(shared / device.shared_bytes, 2), log(shared / batch.threads),
        log(resident), log(occupancy), np.minimum(occupancy, 1), used(queued, resident), log(queued / resident),
        log(registers), log(live[R1]), log(live[S3]), log(live[S4] * batch.threads / device.block_registers),
    ]  # fmt: skip


def _warp_addresses(batch: Batch) -> np.ndarray:
    """Say where a warp's threads start, in the output and in shared memory, as sorted [kernel, buffer, lane]."""
    pitches = np.cumprod(batch.stored_sizes, axis=2) / batch.stored_sizes
    steps = (pitches[:, :, None] @ batch.strides)[:, :, 0] * (batch.factors[..., S3] * batch.factors[..., S4])[:, None]
    # Ansor numbers a block's threads in the order of the output's dimensions.
    threads = batch.factors[..., S2, None]
    passes = np.floor(np.arange(_BANKS) * threads / np.cumprod(threads[:, ::-1], axis=1)[:, ::-1])
    coordinates = passes - threads * np.floor(passes / threads)
    return np.sort(np.minimum(steps @ coordinates, 2.0**52).astype(int), axis=2)


def memory_columns(batch: Batch) -> Columns:
    """Describe the traffic to global and shared memory, with its coalescing and its bank conflicts."""
    threads, step, vectors = batch.threads[:, None], batch.step[:, None], batch.vectors
    fetched, loads, spans = batch.fetched, batch.loads, batch.block_spans
    runs = _runs(spans, batch.sizes)
    useful = used(runs, _SECTOR)
    thread_runs = _runs(batch.spans(batch.inside[..., R1]), batch.stored_sizes)
    widths = np.gcd(np.minimum(thread_runs, 2.0**52).astype(int), 4)  # the compiler joins up to four aligned accesses
    copies = np.ceil(fetched / (threads * vectors))

    addresses = _warp_addresses(batch)
    reads, writes = addresses[:, INPUTS], addresses[:, OUTPUT]
    distinct = np.diff(reads, axis=2, prepend=-1) > 0
    banks = np.arange(2 * len(reads)).reshape(-1, 2, 1) * _BANKS + reads % _BANKS
    conflicts = np.bincount(banks.ravel(), distinct.ravel(), banks.size).reshape(banks.shape).max(axis=2)
    sectors, lines = (1 + (np.diff(writes // size, axis=1) > 0).sum(axis=1) for size in (_SECTOR, _BANKS))
    reduction = batch.level[:, R0] * batch.step / batch.accumulators

    # For one multiply-add, or one step of a thread. These add up over the inputs.
    traffic, shared_loads = fetched / (threads * step), loads[R1] / step
    inner_loads = loads[S3] * batch.level[:, R1, None] / step
    innermost = batch.level[:, S1, None] * batch.level[:, S4, None]
    costs = [
        traffic, traffic / useful[:, INPUTS], shared_loads, inner_loads, shared_loads * conflicts,
        shared_loads * conflicts / widths[:, INPUTS], copies * vectors / step, copies,
        loads[R2] / (innermost * batch.level[:, R2, None]), loads[S4] / innermost,
    ]  # fmt: skip
    each = [
        log(fetched / threads), log(traffic), log(shared_loads), log(inner_loads), log(loads[S4]), log(copies),
        log(conflicts), log(distinct.sum(axis=2)), log(vectors), vectors > 1, used(fetched, threads * vectors),
        (vectors > 1) & (spans[:, INPUTS, 0] % vectors == 0), copies * vectors <= batch.unroll_limit[:, None],
        np.log2(fetched) % 1 == 0, (spans[:, INPUTS] > 1).sum(axis=2) / 4,
        (np.log2(spans[:, INPUTS]) % 1 > 0).sum(axis=2) / 4,  # each makes a copy's index a real division
        log(runs), useful, log(thread_runs), log(widths), log(spans[..., 0]),
    ]  # fmt: skip
    totals = [log(cost.sum(axis=1)) for cost in costs] + [log(sectors), log(lines), log(sectors / reduction)]
    return totals + [column for table in each for column in table.T]


def extract(schedules: Sequence[Schedule], device: Device) -> np.ndarray:
    """Compute the features, as [program, kernel, column]."""
    programs = [schedule.kernels for schedule in schedules]
    counts = list(map(len, programs))
    with np.errstate(all="ignore"):  # a damaged record's numbers may overflow
        batch = Batch(list(chain.from_iterable(programs)), device)
        tiled = np.stack([*tile_columns(batch), *unrolling_columns(batch)]) * batch.tiled
        described = np.stack([batch.described, *occupancy_columns(batch), *memory_columns(batch)]) * batch.described
        each_thread = np.where(batch.tiled, batch.level[:, R0] * batch.step, _UNTILED_WORK)
        work = np.sqrt(batch.blocks * batch.threads * each_thread)  # small kernels take longer than their arithmetic
        return heaviest_rows([*launch_columns(batch), *tiled, *described, shares(counts, work)], counts, work, ROWS)
