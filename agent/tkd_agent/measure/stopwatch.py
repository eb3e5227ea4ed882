"""Times a kernel as a network would call it: on a CPU, with its activations fresh in the caches and its weights not."""

from __future__ import annotations

import math
import statistics
import time
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from typing import List, Union

import numpy as np

from tkd_agent.engines.protocol import TrialLibrary
from tkd_agent.measure import timing
from tkd_agent.runtime.binding import LoadedTrial

_SAMPLE_SECONDS = 0.0015
_GPU_SAMPLE_SECONDS, _MOST_LAUNCHES = 0.003, 200
_ALIGNMENT = 64
_WEIGHTS = "float32", "int32"  # the second holds words of narrow numbers
_LARGEST_FOOTPRINT = 64 << 20  # no last cache that a board has holds more


def _filled(dtype: str, size: int) -> np.ndarray:
    """`size` aligned bytes. Floats are near 1, and integers are 0, which any index may be."""
    room = np.zeros(size + 2 * _ALIGNMENT, np.uint8)
    aligned = room[-room.ctypes.data % _ALIGNMENT :][: size + -size % _ALIGNMENT]
    aligned.view(dtype)[:] = 0.9 if "float" in dtype else 0
    return aligned


@lru_cache(maxsize=12)
def _buffer(position: int, dtype: str, size: int) -> np.ndarray:
    """Shared by a task's programs, which differ only in how they fold the weights."""
    return _filled(dtype, size)


def _buffers(kernel: TrialLibrary) -> List[np.ndarray]:
    return [_buffer(position, each.dtype, each.size) for position, each in enumerate(kernel.arguments)]


class _Ring:
    """Stands for all of a network's weights. Each call reads the next part, so the caches forget the first."""

    def __init__(self, footprint: int, dtype: str) -> None:
        self._memory = _filled(dtype, footprint)
        self._address, self._footprint, self._next = self._memory.ctypes.data, footprint, 0

    def take(self, size: int) -> int:
        start = self._next if self._next + size <= self._footprint else 0
        self._next = start + size + -size % _ALIGNMENT
        return int(self._address + start)


_ring = lru_cache(maxsize=len(_WEIGHTS))(_Ring)


class _CpuStopwatch:
    def __init__(self, trial: LoadedTrial, kernel: TrialLibrary, footprint: int) -> None:
        footprint = min(footprint, _LARGEST_FOOTPRINT)
        self._trial, self._buffers = trial, _buffers(kernel)
        self._addresses = [buffer.ctypes.data for buffer in self._buffers]
        self._weights = {
            position: (_ring(footprint, each.dtype), each.size)
            for position, each in enumerate(kernel.arguments)
            if each.constant and each.dtype in _WEIGHTS and each.size <= footprint
        }

    def _call(self) -> float:
        for position, (ring, size) in self._weights.items():
            self._addresses[position] = ring.take(size)
        return self._trial.time(self._addresses)

    def sample(self) -> float:
        """Returns the seconds of one call."""
        end, costs = time.perf_counter() + _SAMPLE_SECONDS, [self._call()]
        while time.perf_counter() < end:
            costs.append(self._call())
        self._trial.rest()
        return statistics.median(costs)


class _GpuStopwatch:
    """A sample is a row of launches, since one is too short for the device's clock."""

    def __init__(self, trial: LoadedTrial, kernel: TrialLibrary) -> None:
        self._trial, self._launches = trial, 1
        buffers = _buffers(kernel)
        trial.time([buffer.ctypes.data for buffer in buffers])  # a driver may finish compiling at the first launch

    def sample(self) -> float:
        """Returns the seconds of one call."""
        seconds = max(self._trial.time(None, self._launches), 1e-9)
        self._launches = min(math.ceil(_GPU_SAMPLE_SECONDS / seconds), _MOST_LAUNCHES)
        return seconds


def _stopwatch(opened: ExitStack, kernel: TrialLibrary, footprint: int) -> Union[_CpuStopwatch, _GpuStopwatch]:
    trial = opened.enter_context(closing(LoadedTrial(Path(kernel.path))))
    return _GpuStopwatch(trial, kernel) if kernel.gpu else _CpuStopwatch(trial, kernel, footprint)


def time_kernels(kernels: List[TrialLibrary], footprint: int, interleave: bool) -> List[List[float]]:
    """Returns each kernel's seconds a call, in several samples. With `interleave`, the slower ones drop out early.

    A kernel meets its weights again only after `footprint` bytes of other weights, as it would in the network.
    """
    with ExitStack() as opened:
        samplers = [_stopwatch(opened, kernel, footprint).sample for kernel in kernels]
        return timing.interleave(samplers) if interleave else timing.take_turns(samplers)


def try_kernel(kernel: TrialLibrary) -> None:
    """Runs it once, and raises an error if it does not launch."""
    buffers = _buffers(kernel)
    with closing(LoadedTrial(Path(kernel.path))) as trial:
        trial.time([buffer.ctypes.data for buffer in buffers])
