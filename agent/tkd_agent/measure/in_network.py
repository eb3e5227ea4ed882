"""Times each kernel of a library where it runs: after the kernel before it, with the caches as that left them."""

from __future__ import annotations

import time
from contextlib import closing
from pathlib import Path
from typing import Iterator, List, Optional, Tuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tkd_agent.frontend.inputs import Arrays, load_arrays
from tkd_agent.runtime.binding import Library
from tkd_core.jobs.native import DEFAULT_NAME, KERNELS, attachments, name_among
from tkd_core.jobs.profile import KernelProfile, NetworkProfile

COPYING = "copying the inputs and outputs"

_TURNS, _MOST_RUNS = 6, 400  # of each library, and in each turn


def described_kernels(library: Path) -> Optional[List[KernelProfile]]:
    """Returns what a library says of its kernels, or None for one that cannot be profiled."""
    try:
        return msgspec.json.decode(attachments(library)[KERNELS], type=List[KernelProfile])
    except (KeyError, msgspec.DecodeError):
        return None


def profile_libraries(libraries: List[str], arrays: str, seconds: float) -> List[NetworkProfile]:
    """Runs each library for about so many seconds, on the inputs in the file `arrays`.

    They take turns, so that the machine's drift treats them alike. Only one is loaded at a time, to save memory.
    """
    inputs, described = load_arrays(arrays), [described_kernels(Path(path)) or [] for path in libraries]
    calls: List[List[float]] = [[] for _ in libraries]
    marked: List[List[np.ndarray]] = [[] for _ in libraries]
    turns = _TURNS if len(libraries) > 1 else 1
    for number in list(range(len(libraries))) * turns:
        path, launches = Path(libraries[number]), sum(kernel.launches for kernel in described[number])
        with closing(Library(path, name_among(attachments(path)) or DEFAULT_NAME)) as library:
            for plain, parts in _runs(library, inputs, launches, seconds / turns):
                calls[number].append(plain)
                marked[number].append(parts)
    return [_summary(kernels, some, np.array(parts)) for kernels, some, parts in zip(described, calls, marked)]


def _runs(library: Library, inputs: Arrays, launches: int, seconds: float) -> Iterator[Tuple[float, np.ndarray]]:
    """Yields the seconds of a plain call, and those of each part of the profiled call after it."""
    library(inputs)  # the first call meets cold pages
    end = time.perf_counter() + seconds
    for _ in range(_MOST_RUNS):
        start = time.perf_counter()
        library.run(inputs)
        yield time.perf_counter() - start, library.profile(inputs, launches)
        if time.perf_counter() > end:
            return


def _summary(kernels: List[KernelProfile], calls: List[float], marked: np.ndarray) -> NetworkProfile:
    """The kernels' medians would add up to less than any call, so each gets its usual share of the median run."""
    totals, quarter = marked.sum(axis=1), len(marked) // 4
    means = marked[np.argsort(totals)[quarter : len(marked) - quarter]].mean(axis=0)
    copy_in, *launches, copy_out = 1e3 * np.median(totals) * means / means.sum()
    ends = np.cumsum([kernel.launches for kernel in kernels])
    timed = [replace(each, ms=_rounded(sum(launches[end - each.launches : end]))) for each, end in zip(kernels, ends)]
    copying = KernelProfile(COPYING, [], _rounded(copy_in + copy_out))
    return NetworkProfile(_rounded(1e3 * float(np.median(calls))), [*timed, copying])


def _rounded(ms: float) -> float:
    return float(f"{ms:.4g}")
