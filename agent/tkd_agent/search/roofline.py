"""The device's measured limits, and the least time in which it could run a kernel."""

from __future__ import annotations

from typing import NamedTuple, Tuple, Union

import numpy as np

from tkd_agent.engines.protocol import FixedKernel, Task

LAUNCH_SECONDS = {"cpu": 1e-6, "gpu": 3e-6}  # that even an empty kernel takes, roughly


def _in_floats(task: Task) -> float:
    """Returns the operations on float32 that would take as long as a task's. A vector holds more of a smaller type.

    A product of narrow numbers counts its words, for each of which the processor has one instruction at best.
    """
    sizes = (np.dtype(nest.dtype).itemsize for nest in task.computation if nest.reduction)
    return task.operations * min(max(sizes, default=4) / 4, 1)


class Peak(NamedTuple):
    """The most arithmetic that the device has done in a second, and the most bytes that it has moved."""

    operations: float
    weight_bytes: float
    activation_bytes: float
    launch_seconds: float = LAUNCH_SECONDS["cpu"]

    def _seconds(self, kernel: Union[Task, FixedKernel]) -> Tuple[float, float, float]:
        operations = _in_floats(kernel) if isinstance(kernel, Task) else 0
        weights = sum(argument.size for argument in kernel.arguments if argument.constant)
        activations = sum(argument.size for argument in kernel.arguments) - weights
        return operations / self.operations, weights / self.weight_bytes, activations / self.activation_bytes

    def floor(self, kernel: Union[Task, FixedKernel]) -> float:
        """Returns the seconds that the kernel needs for its arithmetic or its memory traffic, whichever is more."""
        arithmetic, weights, activations = self._seconds(kernel)
        return max(arithmetic, weights, activations / 2) + self.launch_seconds  # reading alone is faster than copying

    def guess(self, kernel: Union[Task, FixedKernel]) -> float:
        """Returns the seconds of a good program, which prefetches most of its weights while it computes."""
        arithmetic, weights, activations = self._seconds(kernel)
        if isinstance(kernel, FixedKernel):
            return 2 * (weights + activations) + self.launch_seconds
        computing = 1.1 * arithmetic / kernel.fill
        if not kernel.tiled:
            return computing + 3 * (weights + activations) + self.launch_seconds
        return max(computing, weights) + min(computing, weights) / 4 + activations + self.launch_seconds
