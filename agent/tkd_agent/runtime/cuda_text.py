"""Translates the OpenCL C that TVM and TKD write into CUDA. `opencl.cuh` has the types and functions that it then needs."""

from __future__ import annotations

import math
import re
from typing import Dict, Sequence

from tkd_agent.graph.executable import Launch
from tkd_agent.runtime.nvrtc import compile_cuda
from tkd_agent.runtime.toolchain import SOURCES

_TYPE, _LANES = r"(u?char|u?short|u?int|u?long|half|float|double|bool)", r"(2|3|4|8|16)"
_SUBSTITUTIONS = [
    (r"(?ms)^#if.*?^#endif\n", ""),  # these switch extensions on
    (r"(?m)^#pragma OPENCL.*\n|^__kernel .*;\n", ""),
    (r"(?m)^(\s*)__local (?=\w+ \w+\[)", r"\1__shared__ __align__(16) "),
    (rf"(?m)^(\s*)(?={_TYPE} \w+\[)", r"\1__align__(16) "),  # a thread's own array may be read in vectors
    (r"\b__(global|local|private) ", ""),
    (r"\bvolatile ", ""),  # every step of a reduction has a barrier
    (r"\brestrict\b", "__restrict__"),
    (r"\bchar(?=\d*\b)", "signed_char"),  # OpenCL's is signed, and an Arm's is not
    (r"\b(vload|vstore)(\d+)\(", r"\1<\2>("),
    (rf"\bconvert_{_TYPE}{_LANES}\(", r"convert<\1, \2>("),
    (rf"\bconvert_{_TYPE}\(", r"convert<\1>("),
    (rf"\bas_({_TYPE}{_LANES}?)\(", r"reinterpret<\1>("),
    (rf"\(((?:signed_)?{_TYPE}{_LANES})\)\(", r"\1("),  # in C++, (float2)(a, b) would be a cast of b alone
    (rf"\b((?:signed_)?{_TYPE}){_LANES}\b", r"vec<\1, \3>"),
    (r"\b(signed_)?char\b", "signed char"),
    (r"\.s([0-9a-fA-F])\b", r".lane[0x\1]"),
]


def cuda_text(opencl: str, launches: Sequence[Launch]) -> str:
    """Each kernel is told its block's size, so that the compiler keeps to the registers that such a block can have.

    It is also told that one block at a time is enough, or it would spill a few registers to make room for another.
    """
    threads: Dict[str, int] = {}
    for launch in launches:
        threads[launch.function] = max(threads.get(launch.function, 1), math.prod(launch.block))
    for pattern, replacement in _SUBSTITUTIONS:
        opencl = re.sub(pattern, replacement, opencl)
    kernels = re.sub(
        r"__kernel void (\w+)",
        lambda found: f'extern "C" __global__ void __launch_bounds__({threads.get(found[1], 1)}, 1) {found[1]}',
        opencl,
    )
    return (SOURCES / "opencl.cuh").read_text() + kernels


def compile_for_cuda(opencl: str, launches: Sequence[Launch], architecture: int) -> bytes:
    """Translates a module's OpenCL C to CUDA, and returns what NVRTC makes of it for that architecture."""
    return compile_cuda(cuda_text(opencl, launches), architecture)
