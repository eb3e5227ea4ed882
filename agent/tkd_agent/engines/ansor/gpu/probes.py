"""Kernels that are known to be good on any CUDA device."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import te

from tkd_agent.engines import Argument, Kernel, Probes
from tkd_agent.engines.ansor.kernels import ENTRY, build_kernel
from tkd_core.device import Device

_THREADS, _SIDE, _TURNS = 128, 4, 1 << 11
_COPIED = 1 << 22  # elements


def _bind(stage: Any, axis: Any) -> Any:
    block, thread = stage.split(axis, _THREADS)
    stage.bind(block, te.thread_axis("blockIdx.x"))
    stage.bind(thread, te.thread_axis("threadIdx.x"))
    return thread


def build_probes(device: Device, path: str) -> Probes:
    def probe(name: str, source: Any, result: Any, schedule: Any) -> Kernel:
        arguments = [Argument("float32", tuple(map(int, tensor.shape))) for tensor in (source, result)]
        return build_kernel(tvm.lower(schedule, [source, result], ENTRY), arguments, device, f"{path}.{name}.so")

    # Each thread sums outer products in its registers.
    threads, k = device.multiprocessors * device.resident_threads // _THREADS * _THREADS, te.reduce_axis((0, _TURNS))
    operands = te.placeholder((64, 2 * _SIDE))
    sums = te.compute(
        (threads, _SIDE, _SIDE), lambda _, i, j: te.sum(operands[k % 64, i] * operands[k % 64, _SIDE + j], k)
    )
    schedule = te.create_schedule(sums.op)
    local = schedule[schedule.cache_write(sums, "local")]
    local.compute_at(schedule[sums], _bind(schedule[sums], sums.op.axis[0]))
    local.reorder(*local.op.reduce_axis, *local.op.axis[1:])
    for axis in local.op.axis[1:]:
        local.unroll(axis)
    arithmetic = probe("arithmetic", operands, sums, schedule)

    source = te.placeholder((_COPIED,))
    copy = te.compute(source.shape, lambda i: source[i] + 1)
    schedule = te.create_schedule(copy.op)
    _bind(schedule[copy], copy.op.axis[0])
    copying = probe("copying", source, copy, schedule)
    return Probes(arithmetic, 2 * threads * _SIDE * _SIDE * _TURNS, copying, copying)
