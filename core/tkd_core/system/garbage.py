"""Keeps Python's cycle collector out of bulk parsing."""

from __future__ import annotations

import gc
from contextlib import contextmanager
from typing import Iterator


@contextmanager
def without_collection() -> Iterator[None]:
    """Switch off the cycle collector for the length of a block.

    Parsing makes many small lists and no cycles, and sets off passes over all of torch's or TVM's objects.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
