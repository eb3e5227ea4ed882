"""Compares a library with ONNX Runtime, as far as this machine can run it."""

from __future__ import annotations

import platform
from contextlib import suppress
from pathlib import Path
from typing import Callable, Optional, Tuple

from msgspec.structs import replace

from tkd_agent.compile.pool import CompilingPool
from tkd_agent.frontend.network import Network
from tkd_agent.graph.executable import CPU, CUDA, OPENCL
from tkd_agent.jobs.preparing import GRAPH_SECONDS
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.worker import CallFailed
from tkd_agent.verify.emulated import Assessment, assess_here, assess_in_qemu, find_qemu
from tkd_core.errors import InputError
from tkd_core.hardware.known_boards import KnownBoard
from tkd_core.jobs.results import Check

Rebuild = Callable[[WorkerPool], Path]  # builds the same library with other workers, for their device


class Checker:
    """It runs the library itself if it can, natively or under qemu. Otherwise it runs a stand-in.

    A stand-in has the same plan, schedules and weights, and is compiled for this machine's processor or GPU.
    """

    def __init__(
        self,
        workers: CompilingPool,
        network: Network,
        board: Optional[KnownBoard],
        seed: int,
        may_emulate: bool,
        on_step: Callable[[str], None],
    ) -> None:
        self._workers, self._network, self._seed, self._on_step = workers, network, seed, on_step
        self._machine = board.machine if board else platform.machine()
        self._qemu = find_qemu(board.machine) if board and may_emulate and workers.device.kind == "cpu" else None

    def check(self, library: Path, rebuild: Rebuild) -> Tuple[Check, Optional[Assessment]]:
        """Returns how it was checked, and what was found. A library that does not run has that as its fault."""
        how: Check = "native"
        try:
            if self._machine == platform.machine() and (found := self._here(self._workers, library)):
                return how, found
            how = "qemu" if self._qemu else "stand-in"
            found = self._emulated(library) if self._qemu else self._stand_in(rebuild)
        except CallFailed as failure:
            return how, Assessment(None, f"it does not run: {failure}", {})
        return how if found else "none", found

    def _here(self, workers: WorkerPool, library: Path) -> Optional[Assessment]:
        self._on_step("checking")
        with workers.runner(alone=False) as runner:
            return runner.call(assess_here, self._network, str(library), self._seed, timeout=GRAPH_SECONDS)

    def _emulated(self, library: Path) -> Assessment:
        self._on_step("checking under qemu")
        with self._workers.runner(alone=False) as runner:
            facts = self._network, str(library), self._seed, self._qemu
            return runner.call(assess_in_qemu, *facts, timeout=GRAPH_SECONDS)

    def _stand_in(self, rebuild: Rebuild) -> Optional[Assessment]:
        device, workers = self._workers.device, self._workers
        workers.dismiss_builders()
        for target in (CPU,) if device.kind == "cpu" else (CUDA, OPENCL):
            facts = workers.folder, target, device.cores, workers.stop, self._network.weight_bytes
            with suppress(InputError), CompilingPool(*facts) as here:  # this machine may have no such GPU
                if not (self._network.dtype and here.gpu and not here.gpu.has_half):
                    self._on_step(f"compiling a stand-in for this machine's {target}")
                    here.use(replace(device, target=here.device.target))
                    return self._here(here, rebuild(here))
        return None
