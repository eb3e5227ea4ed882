"""Waiting for another thread or process."""

from __future__ import annotations

import time
from typing import Callable


def wait_until(condition: Callable[[], object], seconds: float = 180, pause: float = 0.05) -> None:
    """Return once the condition is true, and raise TimeoutError if that takes over `seconds`."""
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            raise TimeoutError(f"the condition did not come true in {seconds:.0f} s")
        time.sleep(pause)
