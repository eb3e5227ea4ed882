"""What this machine has: the cores that we may use, and their caches."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Dict, Optional

from tkd_core.errors import InputError

_CPUS = Path("/sys/devices/system/cpu")


def choose_threads(wanted: Optional[int]) -> int:
    cores = len(os.sched_getaffinity(0))
    if wanted and wanted > cores:
        raise InputError(f"--threads is {wanted}, but the agent may use only {cores} cores; give at most {cores}")
    return wanted or cores


def cache_sizes() -> Dict[str, int]:
    """`l1_bytes` and `l2_bytes`, as far as the kernel tells them. Many Arm boards' kernels do not."""
    sizes = {}
    for cache in (_CPUS / f"cpu{min(os.sched_getaffinity(0))}" / "cache").glob("index*"):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2"):
                sizes[f"l{level}_bytes"] = int(size.rstrip("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes


def thread_environment(threads: int) -> Dict[str, str]:
    """Left alone, TVM takes half of an x86's cores, and pins its threads by number whatever the affinity mask."""
    return {
        "TVM_NUM_THREADS": str(threads),
        "TVM_BIND_THREADS": "1" if threads == os.cpu_count() else "0",
        "OPENBLAS_NUM_THREADS": "1",
    }
