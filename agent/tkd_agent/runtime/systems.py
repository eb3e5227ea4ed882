"""What a compiler must know of the system that it builds for."""

from __future__ import annotations

from typing import Dict, Optional, Tuple

import msgspec
from msgspec import Struct

from tkd_agent.runtime.foreign import VARIABLE
from tkd_core.hardware.known_boards import Machine, Size, Version, Word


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
    return {VARIABLE: msgspec.json.encode(system).decode()}


def decode_system(text: str) -> Optional[System]:
    """Reads the variable that `environment_for` has set."""
    return msgspec.json.decode(text, type=Optional[System])
