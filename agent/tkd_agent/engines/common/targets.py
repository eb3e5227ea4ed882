"""The targets for which TVM compiles a device's kernels, and what the runtime is told of them."""

from __future__ import annotations

import platform
from functools import lru_cache
from typing import Any, Dict, Iterable, Optional, Set

import tvm
from tvm.target import codegen

from tkd_agent.engines.common.dialect import CONVENTION
from tkd_agent.graph.executable import CPU, Platform
from tkd_agent.runtime.foreign import foreign_system
from tkd_agent.runtime.processor import missing_instructions
from tkd_core.hardware.device import Device, backend_of, fixed_threads, options_of


def host_target() -> str:
    """Returns the LLVM target of the processor that will run the library, which is usually this machine's."""
    if system := foreign_system():
        target = with_triple(f"llvm -mcpu={system.processor}")
        return f"{target} -mattr=+neon" if system.machine == "aarch64" else target
    target = f"llvm -mcpu={codegen.llvm_get_system_cpu()}"
    if platform.machine() == "aarch64":
        target += f" -mtriple={codegen.llvm_get_system_triple()} -mattr=+neon"
    return target


def with_triple(target: str) -> str:
    """Returns a CPU's target with the machine that is built for. Without one, LLVM would take its own."""
    system = foreign_system()
    return f"{target} -mtriple={system.machine}-unknown-linux-gnu" if system and "-mtriple=" not in target else target


def features_of(target: Any) -> Set[str]:
    """Returns LLVM's names for the instruction sets that a target may use."""
    return set(map(str, codegen.llvm_get_cpu_features(target)))


@lru_cache(maxsize=8)
def processor_options(device: Device) -> Dict[str, Any]:
    """Returns the options of the target for which a CPU's kernels are compiled.

    AMD's SSE4a gains nothing, and would shut out Intel's. A virtual machine, or an old Linux, may hide some extensions
    that this processor's name promises.
    """
    given = options_of(with_triple(device.target))
    options: Dict[str, Any] = {"kind": "llvm", **{name: given[name] for name in ("mcpu", "mtriple") if name in given}}
    options["mattr"] = given["mattr"].split(",") if "mattr" in given else []
    features = features_of(tvm.target.Target(options))
    hidden = _hidden(options.get("mcpu"), features)
    options["mattr"] += [f"-{name}" for name in sorted({*hidden, "sse4a"} & features)]
    return options


def _hidden(processor: Optional[str], features: Set[str]) -> Iterable[str]:
    system = foreign_system()
    if system is None:
        return missing_instructions(features) if processor == codegen.llvm_get_system_cpu() else ()
    return features.difference(system.instructions) if system.instructions and processor == system.processor else ()


def opencl_options(device: Device) -> Dict[str, Any]:
    """Returns the options of every GPU's target. It has no warps, so TVM keeps a barrier out of branches."""
    return {
        "kind": "opencl",
        "max_num_threads": fixed_threads(device),
        "max_threads_per_block": device.max_threads,
        "max_shared_memory_per_block": device.shared_bytes,
    }


@lru_cache(maxsize=8)
def platform_of(device: Device) -> Platform:
    """Returns what the runtime must know of the device's kernels."""
    if device.kind == "gpu":
        return Platform(backend_of(device.target))
    features = features_of(tvm.target.Target(processor_options(device)))
    return Platform(CPU, device.cores, CONVENTION, tuple(sorted(features)), device.l2_bytes)
