"""The system that this process builds for, when that is not the one that it runs on.

A worker builds for one system all its life, so its environment names it.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Optional, Tuple

if TYPE_CHECKING:
    from tkd_agent.runtime.systems import System

VARIABLE = "TKD_BUILD_FOR"


def foreign_system() -> Optional[System]:
    """Returns the system that this process builds for, unless that is its own."""
    if VARIABLE not in os.environ:
        return None
    from tkd_agent.runtime.systems import decode_system  # with msgspec, which the GPU check does without

    return decode_system(os.environ[VARIABLE])


def version_of(text: str) -> Tuple[int, ...]:
    """Returns a version such as 2.27 in a form that compares."""
    return tuple(map(int, text.split(".")))
