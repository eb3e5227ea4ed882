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
from tkd_core.hardware.device import Device, backend_of

FIXED_THREADS = 256  # in a block of TVM's own schedules. Its 1,024 leave each thread of a TX2 only 32 registers


def host_target() -> str:
    arm = f" -mtriple={codegen.llvm_get_system_triple()} -mattr=+neon" * (platform.machine() == "aarch64")
    return f"llvm -mcpu={codegen.llvm_get_system_cpu()}{arm}"


def features_of(target: Any) -> Set[str]:
    return set(map(str, codegen.llvm_get_cpu_features(target)))


def options_of(target: str) -> Dict[str, str]:
    return dict(option.lstrip("-").partition("=")[::2] for option in target.split()[1:])


@lru_cache(maxsize=8)
def processor_options(device: Device) -> Dict[str, Any]:
    """The target for which a CPU's kernels are compiled.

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
    """The target for which any GPU's kernels are written. It has no warps, so TVM keeps a barrier out of branches."""
    return {
        "kind": "opencl",
        "max_num_threads": int(options_of(device.target).get("max_num_threads", FIXED_THREADS)),
        "max_threads_per_block": device.max_threads,
        "max_shared_memory_per_block": device.shared_bytes,
    }


@lru_cache(maxsize=8)
def platform_of(device: Device) -> Platform:
    if device.kind == "gpu":
        return Platform(backend_of(device.target))
    features = features_of(tvm.target.Target(processor_options(device)))
    return Platform(CPU, device.cores, CONVENTION, tuple(sorted(features)))
