"""From what a user gives as --target to a Device."""

from __future__ import annotations

from typing import Any, Callable, Optional

import tvm
from msgspec.structs import replace
from tvm.target import codegen

from tkd_agent.engines.common.targets import features_of, host_target, with_triple
from tkd_agent.graph.executable import CPU, CUDA
from tkd_agent.hardware.board import read_board
from tkd_agent.hardware.cpu import cache_sizes
from tkd_agent.runtime.binding import Limits
from tkd_agent.runtime.foreign import foreign_system
from tkd_core.errors import InputError, gist
from tkd_core.hardware.device import FIXED_THREADS, Device, backend_of, device_from_target, options_of

_TARGETS = "cpu, cuda or opencl"
_MOST_THREADS = 1024  # in a block: no student has seen more, though an OpenCL device may allow it


def choose_device(
    wanted: str, threads: int, gpu: Optional[Limits], parse: Callable[[str], Any], write: Callable[[Any], str]
) -> Device:
    """An engine can `parse` and `write` a target such as `llvm -mcpu=znver4`."""
    backend = backend_of(wanted)
    text = host_target() if wanted == "cpu" else with_triple(wanted) if backend == CPU else _complete_gpu(wanted, gpu)
    try:
        target = parse(text)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"TVM does not know the target {text!r} ({gist(error)}); use --target {_TARGETS}") from None
    if backend != CPU:
        return _describe_gpu(write(target), threads, gpu)
    if target.kind.name != "llvm":
        raise InputError(f"TKD has no schedules for {text!r}; use --target {_TARGETS}, or an llvm or cuda target")
    processor = options_of(text).get("mcpu")
    if processor and processor not in map(str, codegen.llvm_get_cpu_archlist(target)):
        remedy = "correct the board's `processor`" if wanted == "cpu" else "use --target cpu, or correct -mcpu"
        raise InputError(f"LLVM does not know the processor {processor!r}; {remedy}")
    target = tvm.target.Target({**target.export(), "num-cores": threads})
    return with_vectors_and_caches(device_from_target(processor or "llvm", write(target), [threads, *[0] * 7]), target)


def with_vectors_and_caches(device: Device, target: Any) -> Device:
    """The caches are taken to be those of the system that is built for."""
    system = foreign_system()
    caches = {"l1_bytes": system.l1_bytes, "l2_bytes": system.l2_bytes} if system else cache_sizes()
    features = features_of(target)
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if vector_bytes == 64 else device.registers
    return replace(device, vector_bytes=vector_bytes, registers=registers, **caches)


def _complete_gpu(wanted: str, gpu: Optional[Limits]) -> str:
    """An OpenCL device's name is part of its target, so that no other device takes its records for its own."""
    given = options_of(wanted)
    if backend_of(wanted) != CUDA:
        if given.keys() - {"max_num_threads"} or gpu is None:
            raise InputError("--target opencl takes only -max_num_threads=N; TKD_OPENCL_DEVICE chooses the device")
        wanted += f" -model={gpu.model}"
        wanted += f" -max_shared_memory_per_block={gpu.shared_bytes} -max_threads_per_block={gpu.max_threads}"
    elif "arch" not in given:
        if gpu is None:
            raise InputError("the agent sees no CUDA device; run `tkd-agent doctor --target cuda` there")
        wanted += f" -arch=sm_{gpu.architecture}"
    threads = min(FIXED_THREADS, gpu.max_threads) if gpu else FIXED_THREADS
    return wanted if "max_num_threads" in given else f"{wanted} -max_num_threads={threads}"


def _describe_gpu(target: str, threads: int, gpu: Optional[Limits]) -> Device:
    """The driver's limits win over those of the board's table."""
    on_cuda, system = backend_of(target) == CUDA, foreign_system()
    known = read_board().gpu if on_cuda and not system else None
    name = system.gpu if system and system.gpu else options_of(target)["arch" if on_cuda else "model"]
    device = known or device_from_target(name, target)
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
