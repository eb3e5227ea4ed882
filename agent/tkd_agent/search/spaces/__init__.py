"""The search spaces. Each kind of device has its own, so that the rest of the search need not tell them apart."""

from __future__ import annotations

from functools import lru_cache

from tkd_agent.search.spaces.cpu.space import cpu_space
from tkd_agent.search.spaces.gpu.space import gpu_space
from tkd_agent.search.spaces.protocol import SearchSpace
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation


@lru_cache(maxsize=256)
def space_of(computation: Computation, device: Device, may_tile: bool) -> SearchSpace:
    """`may_tile` is false for a task whose loops the engine could not split as a tiling would."""
    return (gpu_space if device.kind == "gpu" else cpu_space)(computation, device, may_tile)
