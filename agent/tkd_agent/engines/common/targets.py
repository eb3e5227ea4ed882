"""The targets for which TVM compiles a device's kernels, and what the runtime is told of them."""

from __future__ import annotations

import platform
from functools import lru_cache
from typing import Any, Dict, Set

import tvm
from tvm.target import codegen

from tkd_agent.engines.common.dialect import CONVENTION
from tkd_agent.graph.executable import CPU, Platform
from tkd_agent.runtime.processor import missing_instructions
from tkd_core.hardware.device import Device, backend_of, fixed_threads


def host_target() -> str:
    """Returns the LLVM target of this machine's processor."""
    target = f"llvm -mcpu={codegen.llvm_get_system_cpu()}"
    if platform.machine() == "aarch64":
        target += f" -mtriple={codegen.llvm_get_system_triple()} -mattr=+neon"
    return target


def features_of(target: Any) -> Set[str]:
    """Returns LLVM's names for the instruction sets that a target may use."""
    return set(map(str, codegen.llvm_get_cpu_features(target)))


def options_of(target: str) -> Dict[str, str]:
    """Returns the options of a target's text, such as `mcpu`, by name."""
    return dict(option.lstrip("-").partition("=")[::2] for option in target.split()[1:])


@lru_cache(maxsize=8)
def processor_options(device: Device) -> Dict[str, Any]:
    """Returns the options of the target for which a CPU's kernels are compiled.

    AMD's SSE4a gains nothing, and would shut out Intel's. A virtual machine, or an old Linux, may hide some extensions
    that this processor's name promises.
    """
    given = options_of(device.target)
    options: Dict[str, Any] = {"kind": "llvm", **{name: given[name] for name in ("mcpu", "mtriple") if name in given}}
    options["mattr"] = given["mattr"].split(",") if "mattr" in given else []
    features = features_of(tvm.target.Target(options))
    hidden = missing_instructions(features) if options.get("mcpu") == codegen.llvm_get_system_cpu() else []
    options["mattr"] += [f"-{name}" for name in sorted({*hidden, "sse4a"} & features)]
    return options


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
