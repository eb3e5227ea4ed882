"""What this machine has: the cores that we may use, and their caches."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path
from typing import Dict, Optional

from tkd_agent.hardware.board import system_path
from tkd_core.errors import InputError

_CPUS = Path("/sys/devices/system/cpu")
# By maker and part. A chip with two kinds is named for the first that it has, whose instructions the other has too.
_ARM_CORES = {
    (0x41, 0xD42): "cortex-a78ae", (0x41, 0xD41): "cortex-a78", (0x41, 0xD0D): "cortex-a77",
    (0x41, 0xD0B): "cortex-a76", (0x41, 0xD0C): "neoverse-n1", (0x4E, 0x004): "carmel",
    (0x41, 0xD09): "cortex-a73", (0x41, 0xD08): "cortex-a72", (0x41, 0xD07): "cortex-a57",
    (0x41, 0xD05): "cortex-a55", (0x41, 0xD03): "cortex-a53",
}  # fmt: skip
_X86_LEVELS = {
    "x86-64-v2": "popcnt sse4_1 sse4_2 ssse3",
    "x86-64-v3": "abm avx avx2 bmi1 bmi2 f16c fma movbe",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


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


def processor_name() -> str:
    """Return LLVM's name for this processor, or for a plainer one. An agent with no TVM has no LLVM to ask."""
    try:
        cpuinfo = system_path("proc/cpuinfo").read_text(errors="replace")
    except OSError:
        cpuinfo = ""
    if parts := re.findall(r"CPU implementer\s*: 0x(\w+)\n(?:.+\n)*?CPU part\s*: 0x(\w+)", cpuinfo):
        found = {(int(maker, 16), int(part, 16)) for maker, part in parts}
        return next((name for core, name in _ARM_CORES.items() if core in found), "generic")
    flags, name = set(cpuinfo.split()), "x86-64" if platform.machine() == "x86_64" else "generic"
    for level, needed in _X86_LEVELS.items():
        if not flags.issuperset(needed.split()):
            break
        name = level
    return name
