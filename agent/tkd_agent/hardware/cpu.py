"""What this machine has: the cores that we may use, and their caches."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Dict, Optional

from tkd_core.errors import InputError

_CPUS = Path("/sys/devices/system/cpu")


def choose_threads(wanted: Optional[int]) -> int:
    """Return the wanted number of threads, or else that of the cores that we may use. More than that is refused."""
    cores = len(os.sched_getaffinity(0))
    if wanted and wanted > cores:
        raise InputError(f"--threads is {wanted}, but the agent may use only {cores} cores; give at most {cores}")
    return wanted or cores


def cache_sizes() -> Dict[str, int]:
    """Return `l1_bytes` and `l2_bytes`, as far as the kernel tells them. Many Arm boards' kernels do not."""
    sizes = {}
    for cache in (_CPUS / f"cpu{min(os.sched_getaffinity(0))}" / "cache").glob("index*"):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2"):
                sizes[f"l{level}_bytes"] = int(size.rstrip("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes


def tvm_environment(threads: int) -> Dict[str, str]:
    """Return the variables that a process needs before it loads TVM, to run on this many threads."""
    # TVM pins its threads to the first cores by number, even if those are offline or outside the affinity mask.
    may_pin = threads == os.cpu_count() and os.sched_getaffinity(0) == set(range(threads))
    environment = {
        "TVM_NUM_THREADS": str(threads),  # left alone, it takes half of an x86's cores
        "TVM_BIND_THREADS": "1" if may_pin else "0",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",  # so that a set has one order, and a library the same bytes, at every run
        # Importing Relay makes this folder, by default in a home that may not be writable. Nothing is put in it.
        "TEST_DATA_ROOT_PATH": os.sep,
    }
    if os.path.expanduser("~") == "~":  # the user has no home, and TVM asks for it as it loads
        environment["HOME"] = os.sep
    return environment
