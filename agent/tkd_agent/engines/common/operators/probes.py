"""What the probes compute. Each engine gives them the one schedule that suits."""

from __future__ import annotations

import math
from typing import Any, Callable, List, Sequence

from tvm import te

from tkd_agent.engines.protocol import Argument, Probes, TrialLibrary
from tkd_core.hardware.device import Device

Build = Callable[[List[Any], Sequence[Argument], str, int], TrialLibrary]  # with its path and its operations

GPU_THREADS = 128
_STREAMED, _COPIED, _GPU_COPIED = 1 << 19, 1 << 18, 1 << 22  # elements
_GPU_SIDE, _GPU_TURNS = 4, 1 << 11


def build_probes(device: Device, path: str, build: Build) -> Probes:
    """Builds the three probes. A result's first axis is for cores or threads, and its others fit the registers."""

    def probe(name: str, source: Any, result: Any, operations: int = 0) -> TrialLibrary:
        arguments = [Argument("float32", tuple(map(int, t.shape)), t.op.name == "weights") for t in (source, result)]
        return build([source, result], arguments, f"{path}.{name}.so", operations)

    def summing(name: str, source: Any, shape: Sequence[int], turns: int, term: Any) -> TrialLibrary:
        k = te.reduce_axis((0, turns))
        result = te.compute(shape, lambda i, row, lane: te.sum(term(i, k, row, lane), k), "result")
        return probe(name, source, result, 2 * math.prod(shape) * turns)

    on_gpu, lanes = device.kind == "gpu", device.vector_bytes // 4
    workers = device.multiprocessors * device.resident_threads // GPU_THREADS * GPU_THREADS if on_gpu else device.cores
    # An outer product, from operands that stay in the first cache. It fills three quarters of a CPU's registers.
    rows, columns, turns = (
        (_GPU_SIDE, _GPU_SIDE, _GPU_TURNS) if on_gpu else (device.registers * 3 // 8, 2 * lanes, 1 << 16)
    )
    operands = te.placeholder((64, columns + rows))
    arithmetic = summing(
        "arithmetic", operands, (workers, rows, columns), turns,
        lambda _, k, row, lane: operands[k % 64, columns + row] * operands[k % 64, lane],
    )  # fmt: skip
    source = te.placeholder((_GPU_COPIED,) if on_gpu else (workers, _COPIED // workers // lanes, lanes))
    streaming = copying = probe("copying", source, te.compute(source.shape, lambda *at: source(*at) + 1, "result"))
    if not on_gpu:
        weights = te.placeholder((workers, _STREAMED // workers // (4 * lanes), 4, lanes), name="weights")
        streaming = summing("streaming", weights, (workers, 4, lanes), int(weights.shape[1]), weights)
    return Probes(arithmetic, 2 * workers * rows * columns * turns, streaming, copying)
