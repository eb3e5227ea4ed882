"""Calls a kernel as a network would: with its activations fresh in the caches, and its weights not."""

from __future__ import annotations

import ctypes
import statistics
import time
from functools import lru_cache
from typing import Any, List

import numpy as np
import tvm

from tkd_agent.engines import ENTRY, Kernel
from tkd_agent.engines.shared.dialect import direct_call

_SAMPLE_SECONDS = 0.0015
_ALIGNMENT = 64
_LARGEST_FOOTPRINT = 64 << 20  # no last cache that a board has holds more
_CPU, _TYPE_CODES = 1, {"i": 0, "u": 1, "f": 2, "b": 6}  # as DLPack numbers them


class _Tensor(ctypes.Structure):
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.c_void_p), ("offset", ctypes.c_uint64),
    )  # fmt: skip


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


class _Ring:
    """Stands for all of a network's weights. Each call reads the next part, so the caches forget the first."""

    def __init__(self, footprint: int) -> None:
        self._memory = _filled("float32", 2 * footprint)  # the last part may begin just before the end
        self._address, self._footprint, self._next = self._memory.ctypes.data, footprint, 0

    def take(self, size: int) -> int:
        start = self._next if self._next < self._footprint else 0
        self._next = start + size + -size % _ALIGNMENT
        return int(self._address + start)


_ring = lru_cache(maxsize=1)(_Ring)


class Stopwatch:
    """It calls the kernel's symbol itself: a call through TVM's Python takes longer than many kernels."""

    def __init__(self, kernel: Kernel, footprint: int) -> None:
        self._module = tvm.runtime.load_module(kernel.path)  # gives the library TVM's thread pool
        self._library = ctypes.CDLL(kernel.path)
        self._kept: List[Any] = []
        self._weights = []
        footprint = min(footprint, _LARGEST_FOOTPRINT)
        self._ring = _ring(footprint)
        addresses = []
        for position, argument in enumerate(kernel.arguments):
            memory, dtype = _buffer(position, argument.dtype, argument.size), np.dtype(argument.dtype)
            shape = (ctypes.c_int64 * len(argument.shape))(*argument.shape)
            tensor = _Tensor(
                memory.ctypes.data, (_CPU, 0), len(shape), _TYPE_CODES[dtype.kind], 8 * dtype.itemsize, 1, shape
            )
            self._kept.append((memory, tensor))
            addresses.append(ctypes.addressof(tensor))
            if argument.constant and argument.dtype == "float32" and argument.size <= footprint:
                self._weights.append((tensor, argument.size))
        self._function = direct_call(self._library, ENTRY, addresses)

    def _call(self) -> float:
        for tensor, size in self._weights:
            tensor.data = self._ring.take(size)
        start = time.perf_counter()
        failed = self._function()
        seconds = time.perf_counter() - start
        if failed:
            raise RuntimeError("the kernel failed as it ran")
        return seconds

    def sample(self) -> float:
        """Seconds a call."""
        end, costs = time.perf_counter() + _SAMPLE_SECONDS, [self._call()]
        while time.perf_counter() < end:
            costs.append(self._call())
        return statistics.median(costs)

    def close(self) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._library._handle))
