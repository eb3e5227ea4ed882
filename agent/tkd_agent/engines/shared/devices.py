"""From what a user gives as --target to a Device."""

from __future__ import annotations

import platform
from typing import Any, Callable

import tvm
from msgspec.structs import replace
from tvm.target import codegen

from tkd_agent.board import read_board
from tkd_agent.machine import cache_sizes
from tkd_core.device import Device, device_from_target, is_cuda
from tkd_core.errors import InputError, gist

_FIXED_THREADS = 256  # in a block of TVM's own schedules. Its 1,024 leave each thread of a TX2 only 32 registers


def host_target() -> str:
    arm = f" -mtriple={codegen.llvm_get_system_triple()} -mattr=+neon" * (platform.machine() == "aarch64")
    return f"llvm -mcpu={codegen.llvm_get_system_cpu()}{arm}"


def choose_device(wanted: str, threads: int, parse: Callable[[str], Any], write: Callable[[Any], str]) -> Device:
    """An engine can `parse` and `write` a target such as `llvm -mcpu=znver4`."""
    text = host_target() if wanted == "cpu" else _complete_cuda(wanted) if is_cuda(wanted) else wanted
    try:
        target = parse(text)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"TVM does not know the target {text!r} ({gist(error)}); use --target cpu or cuda") from None
    if is_cuda(text):
        return _describe_gpu(str(target.attrs["arch"]), write(target), threads)
    if target.kind.name != "llvm":
        raise InputError(f"TKD has no schedules for {text!r}; use --target cpu, cuda, or an llvm or cuda target")
    processor = dict(option.partition("=")[::2] for option in text.split()).get("-mcpu")
    if processor and processor not in map(str, codegen.llvm_get_cpu_archlist(target)):
        raise InputError(f"LLVM does not know the processor {processor!r}; use --target cpu, or correct -mcpu")
    target = tvm.target.Target({**target.export(), "num-cores": threads})
    return with_vectors_and_caches(device_from_target(processor or "llvm", write(target), [threads, *[0] * 7]), target)


def with_vectors_and_caches(device: Device, target: Any) -> Device:
    """The caches are taken to be this machine's."""
    features = set(map(str, codegen.llvm_get_cpu_features(target)))
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if vector_bytes == 64 else device.registers
    return replace(device, vector_bytes=vector_bytes, registers=registers, **cache_sizes())


def _complete_cuda(wanted: str) -> str:
    if tvm.get_global_func("target.build.cuda", allow_missing=True) is None:
        raise InputError("the agent's TVM was built without CUDA; use --target cpu, or see docs/jetson.md")
    if "-arch=" not in wanted:
        known = read_board().gpu
        if not known and not tvm.cuda().exist:
            raise InputError("the agent sees no CUDA device; run `tkd-agent doctor --target cuda` there")
        wanted += f" {known.target.split()[1]}" if known else f" -arch=sm_{tvm.cuda().compute_version.replace('.', '')}"
    return wanted if "-max_num_threads=" in wanted else f"{wanted} -max_num_threads={_FIXED_THREADS}"


def _describe_gpu(arch: str, target: str, threads: int) -> Device:
    """The board's table knows the registers, and the driver the rest."""
    device, live = read_board().gpu or device_from_target(arch, target), tvm.cuda()
    if live.exist:
        device = replace(
            device, multiprocessors=live.multi_processor_count, warp=live.warp_size,
            shared_bytes=live.max_shared_memory_per_block, max_threads=live.max_threads_per_block,
        )  # fmt: skip
    return replace(device, target=target, cores=threads)
