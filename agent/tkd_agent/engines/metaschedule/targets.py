"""Targets as text, which this TVM no longer reads, and which users type and records hold."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any, Dict

from tvm.target import Target

from tkd_agent.engines.common.targets import host_target, opencl_options, processor_options
from tkd_core.hardware.device import Device
from tkd_core.ir.metaschedule import target_text

_LISTS = "keys", "libs", "mattr", "cl-opt"


def parse_target(text: str) -> Any:
    """Returns TVM's target for text such as `llvm -mcpu=znver4`."""
    kind, *options = text.split()
    config: Dict[str, Any] = {"kind": kind}
    for name, given, value in (option.lstrip("-").partition("=") for option in options):
        config[name] = (
            value.split(",") if name in _LISTS else int(value) if value.isdigit() else value if given else True
        )
    return Target(config)


def write_target(target: Any) -> str:
    """Returns a target's text, with only the options that were given."""
    config = json.loads(str(target))
    given = (name for name in config.keys() - {"kind", "tag", "keys", "host"} if not name.startswith("feature."))
    return target_text(config, sorted(given))


def stock_target(device: Device) -> Any:
    """Returns the target for what stock TVM builds or reads."""
    target = parse_target(device.target)
    if device.kind == "cpu":
        return target
    limits = {"max_shared_memory_per_block": device.shared_bytes, "max_threads_per_block": device.max_threads}
    return Target({**target.export(), **limits}, host=parse_target(host_target()))


@lru_cache(maxsize=8)
def target_of(device: Device) -> Any:
    """Returns the target for which programs are scheduled. A GPU's is OpenCL, so they use nothing of CUDA's own."""
    if device.kind == "cpu":
        return parse_target(device.target)
    return Target({**opencl_options(device), "thread_warp_size": device.warp}, host=parse_target(host_target()))


@lru_cache(maxsize=8)
def compiler_target(device: Device) -> Any:
    """Returns the target for which the device's kernels are compiled."""
    if device.kind == "cpu":
        return Target({**target_of(device).export(), **processor_options(device)})
    return Target(opencl_options(device), host=parse_target(host_target()))
