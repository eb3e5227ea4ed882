"""Keeps programs that could not launch away from the CUDA compiler."""

from __future__ import annotations

from typing import Any, Dict

import tvm
from tvm import auto_scheduler

from tkd_core.hardware.device import Device

_ANY = 2**31 - 1
_DEEPEST_BLOCK = 64  # threads along z


def hardware(device: Device) -> Any:
    """Returns the device's limits as Ansor's `HardwareParams`."""
    return auto_scheduler.HardwareParams(
        -1, device.vector_bytes, 64, device.shared_bytes, _ANY, device.max_threads, device.warp // 4, device.warp
    )


def _constraints(device: Device) -> Dict[str, int]:
    return {
        "max_shared_memory_per_block": device.shared_bytes,
        "max_threads_per_block": device.max_threads,
        "max_thread_z": _DEEPEST_BLOCK,
        "max_vthread": device.warp // 4,
        "max_vector_bytes": device.vector_bytes,
    }


def verifies(module: Any, device: Device) -> bool:
    """Asks TVM's verifier whether some lowered functions keep to the device's limits."""
    return all(
        tvm.tir.analysis.verify_gpu_code(function, _constraints(device)) for function in module.functions.values()
    )


def require_valid(module: Any, device: Device) -> None:
    """Raises an error for a lowered GPU module that could not launch."""
    if device.kind == "gpu" and not verifies(module, device):
        raise tvm.TVMError("a kernel needs more threads or shared memory than the GPU has")


def is_valid(dag: Any, state: Any, device: Device) -> bool:
    """Unrolling is most of the time to lower a program, and changes no verdict."""
    try:
        schedule, tensors = dag.apply_steps_from_state(state)
        with tvm.transform.PassContext(3, disabled_pass=["tir.UnrollLoop"], config={"tir.disable_cse_tir": True}):
            return verifies(tvm.lower(schedule, list(tensors)), device)
    except tvm.TVMError:
        return False
