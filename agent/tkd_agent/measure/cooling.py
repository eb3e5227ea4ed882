"""Waits for a hot board, whose timings would drift."""

from __future__ import annotations

import math
import threading
import time
from typing import Callable

from tkd_agent.hardware.board import read_celsius
from tkd_core.errors import Interrupted

HOT_CELSIUS, COOL_CELSIUS = 80.0, 70.0
_PAUSE_SECONDS = 0.5
_STEADY_SECONDS = 20  # in which it has not lost a degree: a board in a warm place may never be cool


def cool_down(stop: threading.Event, deadline: float, tell: Callable[[float], None]) -> None:
    """Waits while a hot board is still losing heat, and calls `tell` with its temperature meanwhile."""
    celsius = read_celsius()
    if celsius is None or celsius < HOT_CELSIUS:
        return
    mark, marked = math.inf, 0.0
    while celsius is not None and celsius > COOL_CELSIUS and (now := time.monotonic()) < deadline:
        if celsius <= mark - 1:
            mark, marked = celsius, now
        elif now > marked + _STEADY_SECONDS:
            return
        tell(celsius)
        if stop.wait(_PAUSE_SECONDS):
            raise Interrupted
        celsius = read_celsius()
