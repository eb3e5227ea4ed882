"""Times a kernel with TVM's own evaluator, which waits for the device."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Tuple

import numpy as np
import tvm

from tkd_agent.engines import ENTRY, Kernel
from tkd_agent.engines.shared.dialect import to_device

_SAMPLE_SECONDS, _MOST_CALLS = 0.003, 200


@lru_cache(maxsize=12)
def _buffer(position: int, dtype: str, shape: Tuple[int, ...], device: Any) -> Any:
    """Shared by a task's programs. Floats are small, and integers are 0, which any index may be."""
    return to_device(np.full(shape, 0.01 if "float" in dtype else 0, dtype), device)


class DeviceStopwatch:
    def __init__(self, kernel: Kernel, device: Any) -> None:
        self._module, self._device, self._calls = tvm.runtime.load_module(kernel.path), device, 1
        self._arguments = [_buffer(n, each.dtype, each.shape, device) for n, each in enumerate(kernel.arguments)]

    def sample(self) -> float:
        """Seconds a call."""
        seconds = float(self._module.time_evaluator(ENTRY, self._device, number=self._calls)(*self._arguments).mean)
        self._calls = min(math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)), _MOST_CALLS)
        return seconds

    def close(self) -> None:
        del self._module


def context_is_alive(device: Any) -> bool:
    """After an illegal access or a launch that timed out, every CUDA call of the process fails."""
    try:
        device.sync()
    except RuntimeError:
        return False
    return True
