"""The system that a worker builds for, when that is not the one that it runs on.

A worker builds for one system all its life, so its environment names it.
"""

from __future__ import annotations

import os
from typing import Dict, Optional, Tuple

import msgspec
from msgspec import Struct

from tkd_core.hardware.known_boards import Machine, Size, Version, Word

_VARIABLE = "TKD_BUILD_FOR"


class System(Struct, frozen=True):
    """All that a compiler would otherwise ask its own machine."""

    machine: Machine
    processor: Word  # LLVM's name
    glibc: Version
    l1_bytes: Size
    l2_bytes: Size
    gpu: Optional[Word] = None  # its name among the known devices
    cuda: Optional[Version] = None  # of its driver
    instructions: Optional[Tuple[Word, ...]] = None  # if it may have fewer than the processor's name promises


def environment_for(system: Optional[System]) -> Dict[str, str]:
    """Returns the variables of a worker that builds for `system`, or with None for its own machine."""
    return {_VARIABLE: msgspec.json.encode(system).decode()}


def foreign_system() -> Optional[System]:
    """Returns the system that this process builds for, unless that is its own."""
    return msgspec.json.decode(os.environ.get(_VARIABLE, "null"), type=Optional[System])


def version_of(text: str) -> Tuple[int, ...]:
    """Returns a version such as 2.27 in a form that compares."""
    return tuple(map(int, text.split(".")))
