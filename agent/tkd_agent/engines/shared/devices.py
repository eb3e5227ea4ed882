"""From what a user gives as --target to a Device."""

from __future__ import annotations

import platform
import re
from functools import lru_cache
from typing import Any, Callable, Dict, Optional, Set

import tvm
from msgspec.structs import replace
from tvm.target import codegen

from tkd_agent.board import read_board
from tkd_agent.engines.shared.dialect import CONVENTION
from tkd_agent.graph.executable import CPU, CUDA, Platform
from tkd_agent.machine import cache_sizes
from tkd_agent.runtime.binding import Limits
from tkd_agent.runtime.processor import missing_instructions
from tkd_core.device import Device, backend_of, cuda_architecture, device_from_target
from tkd_core.errors import InputError, gist

_TARGETS = "cpu, cuda or opencl"
_MOST_THREADS = 1024  # in a block: no student has seen more, though an OpenCL device may allow it
_FIXED_THREADS = 256  # in a block of TVM's own schedules. Its 1,024 leave each thread of a TX2 only 32 registers


def host_target() -> str:
    arm = f" -mtriple={codegen.llvm_get_system_triple()} -mattr=+neon" * (platform.machine() == "aarch64")
    return f"llvm -mcpu={codegen.llvm_get_system_cpu()}{arm}"


def choose_device(
    wanted: str, threads: int, gpu: Optional[Limits], parse: Callable[[str], Any], write: Callable[[Any], str]
) -> Device:
    """An engine can `parse` and `write` a target such as `llvm -mcpu=znver4`."""
    backend = backend_of(wanted)
    text = host_target() if wanted == "cpu" else wanted if backend == CPU else _complete_gpu(wanted, gpu)
    try:
        target = parse(text)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"TVM does not know the target {text!r} ({gist(error)}); use --target {_TARGETS}") from None
    if backend != CPU:
        return _describe_gpu(write(target), threads, gpu)
    if target.kind.name != "llvm":
        raise InputError(f"TKD has no schedules for {text!r}; use --target {_TARGETS}, or an llvm or cuda target")
    processor = dict(option.partition("=")[::2] for option in text.split()).get("-mcpu")
    if processor and processor not in map(str, codegen.llvm_get_cpu_archlist(target)):
        raise InputError(f"LLVM does not know the processor {processor!r}; use --target cpu, or correct -mcpu")
    target = tvm.target.Target({**target.export(), "num-cores": threads})
    return with_vectors_and_caches(device_from_target(processor or "llvm", write(target), [threads, *[0] * 7]), target)


def with_vectors_and_caches(device: Device, target: Any) -> Device:
    """The caches are taken to be this machine's."""
    features = _features(target)
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if vector_bytes == 64 else device.registers
    return replace(device, vector_bytes=vector_bytes, registers=registers, **cache_sizes())


def _features(target: Any) -> Set[str]:
    return set(map(str, codegen.llvm_get_cpu_features(target)))


def _options(target: str) -> Dict[str, str]:
    return dict(option.lstrip("-").partition("=")[::2] for option in target.split()[1:])


@lru_cache(maxsize=8)
def processor_options(device: Device) -> Dict[str, Any]:
    """The target for which a CPU's kernels are compiled.

    AMD's SSE4a gains nothing, and would shut out Intel's. A virtual machine, or an old Linux, may hide some extensions
    that this processor's name promises.
    """
    given = _options(device.target)
    options: Dict[str, Any] = {"kind": "llvm", **{name: given[name] for name in ("mcpu", "mtriple") if name in given}}
    options["mattr"] = given["mattr"].split(",") if "mattr" in given else []
    features = _features(tvm.target.Target(options))
    hidden = missing_instructions(features) if options.get("mcpu") == codegen.llvm_get_system_cpu() else []
    options["mattr"] += [f"-{name}" for name in sorted({*hidden, "sse4a"} & features)]
    return options


def opencl_options(device: Device) -> Dict[str, Any]:
    """The target for which any GPU's kernels are written. It has no warps, so TVM keeps a barrier out of branches."""
    return {
        "kind": "opencl",
        "max_num_threads": int(_options(device.target).get("max_num_threads", _FIXED_THREADS)),
        "max_threads_per_block": device.max_threads,
        "max_shared_memory_per_block": device.shared_bytes,
    }


@lru_cache(maxsize=8)
def platform_of(device: Device) -> Platform:
    if device.kind == "gpu":
        return Platform(backend_of(device.target))
    features = _features(tvm.target.Target(processor_options(device)))
    return Platform(CPU, device.cores, CONVENTION, tuple(sorted(features)))


def _complete_gpu(wanted: str, gpu: Optional[Limits]) -> str:
    """An OpenCL device's name is part of its target, so that no other device takes its records for its own."""
    known, given = read_board().gpu, _options(wanted)
    if backend_of(wanted) != CUDA:
        if given or gpu is None:
            raise InputError("--target opencl takes no options; choose among devices with TKD_OPENCL_DEVICE")
        wanted += f" -model={re.sub('[^a-z0-9]+', '-', gpu.name.lower()).strip('-') or 'unnamed'}"
        wanted += f" -max_shared_memory_per_block={gpu.shared_bytes} -max_threads_per_block={gpu.max_threads}"
    elif "arch" not in given:
        if not gpu and not known:
            raise InputError("the agent sees no CUDA device; run `tkd-agent doctor --target cuda` there")
        wanted += f" -arch=sm_{gpu.architecture if gpu else known and cuda_architecture(known.target)}"
    threads = min(_FIXED_THREADS, gpu.max_threads) if gpu else _FIXED_THREADS
    return wanted if "max_num_threads" in given else f"{wanted} -max_num_threads={threads}"


def _describe_gpu(target: str, threads: int, gpu: Optional[Limits]) -> Device:
    """The driver's limits win over those of the board's table."""
    on_cuda = backend_of(target) == CUDA
    device = (on_cuda and read_board().gpu) or device_from_target(
        _options(target)["arch" if on_cuda else "model"], target
    )
    if gpu:
        limits = {name: value for name, value in gpu._asdict().items() if value and name != "name"}
        device = replace(device, **{name: value for name, value in limits.items() if hasattr(device, name)})
    return replace(
        device,
        target=target,
        cores=threads,
        warp=max(device.warp, 4),  # Ansor allows a quarter as many virtual threads
        max_threads=min(device.max_threads, _MOST_THREADS),
        resident_shared_bytes=max(device.resident_shared_bytes, device.shared_bytes),
    )
