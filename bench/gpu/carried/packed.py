"""What pack.py has left in this folder, and how its kernels become code for this machine's GPU."""

from __future__ import annotations

import json
import lzma
import statistics
import time
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Dict, List

import numpy as np

from tkd_agent.graph.executable import CUDA, Argument, Code, Launch, Operand, Platform
from tkd_agent.runtime.cuda_text import compile_for_cuda
from tkd_agent.runtime.gpus import find_gpu

HERE = Path(__file__).resolve().parent
_MOST_CALLS, _SECONDS = 200, 1.0

Stored = Dict[str, Any]


@lru_cache(maxsize=1)
def arrays() -> Any:
    return np.load(HERE / "arrays.npz")


@lru_cache(maxsize=64)
def candidates_of(kernel: str) -> List[Stored]:
    """Returns a kernel's texts and launches, in the order in which a job would measure them."""
    return list(json.loads(lzma.decompress((HERE / "kernels" / f"{kernel}.json.xz").read_bytes())))


def arguments_of(stored: List[Any]) -> List[Argument]:
    return [Argument(dtype, tuple(shape), constant) for dtype, shape, constant in stored]


def median_ms(call: Callable[[], Any]) -> float:
    """Times whole calls by the host's clock. Every runtime is timed by this one function."""
    call()
    ends = [time.perf_counter()]
    while len(ends) < 3 or (len(ends) < _MOST_CALLS and ends[-1] < ends[0] + _SECONDS):
        call()
        ends.append(time.perf_counter())
    return 1e3 * float(statistics.median(np.diff(ends)))


class Gpu:
    """The device, and a folder for what is compiled for it."""

    def __init__(self, backend: str, work: Path) -> None:
        self.platform, self.work, self.limits = Platform(backend), work, find_gpu(backend, str(work))
        is_cuda = backend == CUDA
        self.target = f"cuda -arch=sm_{self.limits.architecture}" if is_cuda else f"opencl -model={self.limits.model}"

    def code(self, kernel: str, number: int) -> Code:
        """Compiles one candidate."""
        stored, path = candidates_of(kernel)[number], self.work / f"{kernel}.{number}.module"
        launches = tuple(
            Launch._make([*sizes, tuple(map(Operand._make, given))]) for *sizes, given in stored["launches"]
        )
        if not path.exists():
            text, is_cuda = stored["text"], self.platform.backend == CUDA
            path.write_bytes(compile_for_cuda(text, launches, self.limits.architecture) if is_cuda else text.encode())
        return Code(str(path), "", launches, tuple(stored["temporaries"]), is_pointwise=stored["is_pointwise"])
