"""The limits of a device, which a schedule must fit."""

from __future__ import annotations

import re
from typing import Dict, Literal, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from tkd_core.errors import InputError

Kind = Literal["cpu", "gpu"]

FIXED_THREADS = 256  # TVM's own 1,024 would leave each thread of a TX2 only 32 registers

_AVX512 = re.compile(r"avx512|cascadelake|cooperlake|icelake|sapphirerapids|znver[45]|x86-64-v4")
_AVX2 = re.compile(r"avx2|haswell|broadwell|skylake|alderlake|znver[123]|x86-64-v3")
_ARMV8_2 = r"cortex-(a55|a5[12]0|a65|a7[5-9]|a7[12]\d|x\d)|neoverse|ampere|apple-m|grace"
_HALF = re.compile(rf"\+fullfp16|carmel|{_ARMV8_2}")
_DOT_PRODUCT = re.compile(
    rf"\+dotprod|{_ARMV8_2}|\+avx(512)?vnni|rapids|znver[4-9]|(cascade|cooper|ice|tiger|rocket|alder|raptor|meteor|arrow)lake"
)
_BFLOAT16 = re.compile(r"\+avx512bf16|cooperlake|(sapphire|emerald|granite|diamond)rapids|znver[4-9]")
_FIRST_WITH_DP4A = 61
_GPU_TARGETS = ("cuda", "rocm", "nvptx", "opencl", "metal", "vulkan")


class Device(Struct, frozen=True):
    """A device is the CPU or GPU that programs are timed on. Latencies compare only between equal devices."""

    name: str
    kind: Kind
    target: str
    cores: int = 1
    vector_bytes: int = 16
    registers: int = 16  # vector registers of a CPU core
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    warp: int = 1
    shared_bytes: int = 48 << 10
    max_threads: int = 1
    # What a GPU's records do not say. `resident` is what one multiprocessor holds at a time.
    multiprocessors: int = 16
    resident_threads: int = 2048
    resident_shared_bytes: int = 64 << 10
    resident_registers: int = 64 << 10
    block_registers: int = 64 << 10
    platform: str = ""  # the kind of board, with its power mode and versions, if that is known

    def __post_init__(self) -> None:
        if not all(0 < limit < 1 << 40 for limit in astuple(self) if isinstance(limit, int)):
            raise ValueError("a limit of the device is out of range")

    def may_be(self, other: Device) -> bool:
        """Say whether two devices are equal, as far as both are described."""
        return self == (other if self.platform and other.platform else replace(other, platform=self.platform))


def backend_of(target: str) -> str:
    """Name the runtime's back end for a --target: cpu, cuda or opencl."""
    words = target.split()
    return words[0] if words and words[0] in ("cuda", "opencl") else "cpu"


def kind_of(target: str) -> Kind:
    """Say whether a --target is a CPU or a GPU."""
    return "cpu" if backend_of(target) == "cpu" else "gpu"


def has_neon(device: Device) -> bool:
    """Say whether a device is a 64-bit Arm processor, all of which have NEON's vectors."""
    return device.kind == "cpu" and "aarch64" in device.target


def has_half_vectors(device: Device) -> bool:
    """Say whether a device is a processor on which TKD computes in vectors of float16, as Armv8.2 can."""
    return has_neon(device) and bool(_HALF.search(device.target))


def has_dot_product(device: Device) -> bool:
    """Say whether a device is known to sum four products of bytes in one instruction. Only speed depends on it."""
    if backend_of(device.target) == "cuda":
        return cuda_architecture(device.target) >= _FIRST_WITH_DP4A
    return device.kind == "cpu" and bool(_DOT_PRODUCT.search(device.target))


def has_bfloat16(device: Device) -> bool:
    """Say whether a device is a processor with AVX-512's dot product of bfloat16 numbers."""
    return device.kind == "cpu" and device.vector_bytes == 64 and bool(_BFLOAT16.search(device.target))


def options_of(target: str) -> Dict[str, str]:
    """Return the options of a target's text, such as `mcpu`, by name."""
    return dict(option.lstrip("-").partition("=")[::2] for option in target.split()[1:])


def cuda_architecture(target: str) -> int:
    """Read a CUDA target's architecture, such as 62 from `cuda -arch=sm_62`."""
    found = re.search(r"-arch=sm_(\d+)", target)
    if not found:
        raise InputError(f"{target!r} names no architecture; give --target cuda, or one such as 'cuda -arch=sm_62'")
    return int(found[1])


def fixed_threads(device: Device) -> int:
    """Return the most threads in a block of a GPU kernel that is not tuned, which its target may limit."""
    found = re.search(r"-max_num_threads=(\d+)", device.target)
    return int(found[1]) if found else FIXED_THREADS


def device_from_target(name: str, target: str, hardware: Sequence[int] = ()) -> Device:
    """Describe a device from what a record gives: a target and, in later logs, Ansor's eight hardware parameters."""
    given = [max(n, 0) for n in hardware] if len(hardware) == 8 else [0] * 8  # 0 stands for unknown
    cores, _, _, shared_bytes, _, max_threads, _, warp = given
    if target.startswith(_GPU_TARGETS):
        return Device(
            name, "gpu", target, warp=warp or 32, shared_bytes=shared_bytes or 48 << 10, max_threads=max_threads or 1024
        )
    vector_bytes = 64 if _AVX512.search(target) else 32 if _AVX2.search(target) else 16
    registers = 32 if vector_bytes == 64 or "aarch64" in target else 16
    return Device(name, "cpu", target, max(cores, 1), vector_bytes, registers)
