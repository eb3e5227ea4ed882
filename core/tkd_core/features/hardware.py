"""The steps' features, with the device's parameters beside each, after Verma and others (2023)."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from tkd_core.features import primitives
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import Schedule

# Each against a usual value, so that an unusual one stands out.
_USUAL = {
    "cpu": {"cores": 4, "vector_bytes": 32, "registers": 16, "l1_bytes": 32 << 10, "l2_bytes": 512 << 10},
    "gpu": {
        "multiprocessors": 16,
        "warp": 32,
        "max_threads": 1024,
        "shared_bytes": 48 << 10,
        "resident_threads": 2048,
        "resident_shared_bytes": 64 << 10,
        "resident_registers": 64 << 10,
    },
}


def extract(schedules: Sequence[Schedule], device: Device) -> np.ndarray:
    """Compute the features, as [program, step, column]."""
    return _with_parameters(primitives.extract(schedules, device), device)


def extract_cropped(schedules: Sequence[Schedule], device: Device) -> np.ndarray:
    """Compute them from the cropped steps, which older models read."""
    return _with_parameters(primitives.extract_cropped(schedules, device), device)


def _with_parameters(steps: np.ndarray, device: Device) -> np.ndarray:
    parameters = np.log2([getattr(device, name) / usual for name, usual in _USUAL[device.kind].items()]) / 4
    return np.concatenate([steps, steps.any(axis=2, keepdims=True) * parameters.astype(np.float32)], axis=2)
