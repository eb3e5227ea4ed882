"""What a process that runs kernels keeps between calls."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, List

import tvm

from tkd_agent import timing
from tkd_agent.engines import Kernel
from tkd_agent.engines.shared.gpu_stopwatch import DeviceStopwatch, context_is_alive
from tkd_agent.engines.shared.stopwatch import Stopwatch


class Runner:
    def __init__(self) -> None:
        self._gpu: Any = None  # once this process has used it

    def is_sound(self) -> bool:
        return self._gpu is None or context_is_alive(self._gpu)

    def use_gpu(self) -> Any:
        self._gpu = tvm.cuda()
        return self._gpu

    def time(self, kernels: List[Kernel], footprint: int, race: bool) -> List[List[float]]:
        with ExitStack() as opened:
            samplers = []
            for kernel in kernels:
                watch = DeviceStopwatch(kernel, self.use_gpu()) if kernel.gpu else Stopwatch(kernel, footprint)
                opened.callback(watch.close)
                samplers.append(watch.sample)
            return timing.race(samplers) if race else timing.take_turns(samplers)
