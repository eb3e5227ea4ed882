"""The workers of a job that times nothing, and so need not be on the device that they build for."""

from __future__ import annotations

import os
import platform
import threading
from pathlib import Path
from typing import Optional

from tkd_agent.engines.protocol import Compiler
from tkd_agent.graph.executable import CPU, CUDA, OPENCL
from tkd_agent.measure.pool import WorkerPool, must
from tkd_agent.runtime.binding import Limits
from tkd_agent.runtime.systems import System
from tkd_agent.runtime.toolchain import compiler_for
from tkd_agent.search.roofline import Peak
from tkd_core.errors import InputError
from tkd_core.hardware.device import Device, backend_of, options_of
from tkd_core.hardware.known_boards import KnownBoard, KnownGpu
from tkd_core.hardware.known_devices import known_limits

# Only their ratios matter, by which an algorithm is chosen: operations a second for each lane of each core or
# multiprocessor, and bytes a second from memory and from the caches.
_LANE_RATE, _MEMORY_RATE, _CACHE_RATE = 6e9, 2e10, 2e10
_SMALL_MEMORY_RATE = 6e9  # of a board
_GPU_LANES = 48  # at a CPU's clock


class CompilingPool(WorkerPool):
    """Its device is a known board's, or else this machine's. Its peak is assumed, so every run chooses alike."""

    probe_seconds = 1.0

    def __init__(
        self,
        folder: Path,
        target: str,
        threads: Optional[int],
        stop: threading.Event,
        weight_bytes: int,
        board: Optional[KnownBoard] = None,
    ) -> None:
        _require_target(target, board)
        compiler_for(board.machine if board else platform.machine())
        super().__init__(folder, target, None, stop, None, weight_bytes, _system_of(board) if board else None)
        self._board, self._threads = board, threads or (board.cores if board else len(os.sched_getaffinity(0)))
        self.runs_kernels = board is None and "arch" not in options_of(target)

    def describe(self, threads: int) -> Device:
        """Returns the device as it would be with so many threads."""
        with must(f"describe the target {self._target!r}", InputError):
            facts = self._target, threads, self.gpu
            return self.build(lambda builder: builder.call(Compiler.describe_device, *facts, timeout=60))

    def use(self, device: Device) -> None:
        """Builds for this device from now on."""
        is_cpu = device.kind == "cpu"
        cores, lanes = (device.cores, device.vector_bytes // 4) if is_cpu else (device.multiprocessors, _GPU_LANES)
        memory_rate = _SMALL_MEMORY_RATE if self._board and is_cpu else _MEMORY_RATE
        self.device, self.peak = device, Peak(_LANE_RATE * cores * lanes, memory_rate, _CACHE_RATE * cores)

    def _find_gpu(self) -> Optional[Limits]:
        if self._board and self._board.gpu:
            return _limits_of(self._board.gpu)
        return super()._find_gpu() if self.runs_kernels else None

    def _compile_runtime(self) -> None:
        """There are no trials to link it with."""

    def _probe(self) -> None:
        self.use(self.describe(self._threads))


def _require_target(target: str, board: Optional[KnownBoard]) -> None:
    if board is None:
        if not options_of(target).get("mtriple", platform.machine()).startswith(platform.machine()):
            raise InputError(f"{target!r} is for another kind of machine; give --board, which knows its system too")
        return
    targets = [CPU, *([CUDA if board.gpu.architecture else OPENCL] if board.gpu else [])]
    if target not in targets:
        also = "; its name gives the rest" if backend_of(target) in targets else ""
        raise InputError(f"that board cannot take --target {target!r}; give {' or '.join(targets)}{also}")


def _system_of(board: KnownBoard) -> System:
    gpu, cuda = (board.gpu.name, board.gpu.cuda) if board.gpu else (None, None)
    return System(board.machine, board.processor, board.glibc, board.l1_bytes, board.l2_bytes, gpu, cuda)


def _limits_of(gpu: KnownGpu) -> Limits:
    """Returns what the board's driver would say."""
    own = {"warp": gpu.warp, "max_threads": gpu.max_threads, "shared_bytes": gpu.shared_bytes, "has_half": 1}
    limits = {"architecture": gpu.architecture or 0, **own, **known_limits(gpu.name)}
    return Limits(gpu.name, *(limits.get(field, 0) for field in Limits._fields[1:]))
