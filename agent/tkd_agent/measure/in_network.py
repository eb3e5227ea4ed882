"""Times each kernel of a library where it runs: after the kernel before it, with the caches as that left them."""

from __future__ import annotations

import time
from contextlib import closing
from pathlib import Path
from typing import List, Optional, Tuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tkd_agent.frontend.inputs import Arrays, load_arrays
from tkd_agent.runtime.binding import Library
from tkd_core.jobs.native import DEFAULT_NAME, KERNELS, attachments, name_among
from tkd_core.jobs.profile import KernelProfile, NetworkProfile

COPYING = "copying the inputs and outputs"

_FEWEST_RUNS, _MOST_RUNS = 3, 400


def described_kernels(library: Path) -> Optional[List[KernelProfile]]:
    """Returns what a library says of its kernels, or None for one that cannot be profiled."""
    try:
        return msgspec.json.decode(attachments(library)[KERNELS], type=List[KernelProfile])
    except (KeyError, msgspec.DecodeError):
        return None


def profile_library(library: str, arrays: str, seconds: float) -> Optional[NetworkProfile]:
    """Runs the library for about so many seconds, on the inputs in the file `arrays`."""
    kernels = described_kernels(Path(library))
    if kernels is None:
        return None
    with closing(Library(Path(library), name_among(attachments(Path(library))) or DEFAULT_NAME)) as loaded:
        calls, marked = _run_in_turn(loaded, load_arrays(arrays), sum(kernel.launches for kernel in kernels), seconds)
    # The medians of the kernels would add up to less than any call, so these are the means of the middling runs.
    by_total = np.argsort(marked.sum(axis=1))
    copy_in, *launches, copy_out = 1e3 * marked[by_total[len(marked) // 4 : -(len(marked) // 4) or None]].mean(axis=0)
    ends = np.cumsum([kernel.launches for kernel in kernels])
    timed = [replace(each, ms=_rounded(sum(launches[end - each.launches : end]))) for each, end in zip(kernels, ends)]
    copying = KernelProfile(COPYING, [], _rounded(copy_in + copy_out))
    return NetworkProfile(_rounded(1e3 * np.median(calls)), [*timed, copying])


def _run_in_turn(library: Library, inputs: Arrays, launches: int, seconds: float) -> Tuple[List[float], np.ndarray]:
    """Returns the seconds of plain calls, and those of each part of the profiled calls between them."""
    library(inputs)  # the first call meets cold pages
    calls: List[float] = []
    marked, end = [], time.perf_counter() + seconds
    while len(calls) < _FEWEST_RUNS or (len(calls) < _MOST_RUNS and time.perf_counter() < end):
        start = time.perf_counter()
        library.run(inputs)
        calls.append(time.perf_counter() - start)
        marked.append(library.profile(inputs, launches))
    return calls, np.array(marked)


def _rounded(ms: float) -> float:
    return float(f"{ms:.4g}")
