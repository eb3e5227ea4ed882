"""Asks this processor for its extensions, with the very test that a library makes before it runs."""

from __future__ import annotations

import ctypes
import tempfile
from pathlib import Path
from typing import Iterable, List

from tkd_agent.runtime import toolchain


def missing_instructions(extensions: Iterable[str]) -> List[str]:
    """Those of LLVM's names for which a library would refuse this processor."""
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "instructions.so"), toolchain.SOURCES / "instructions.c"
        toolchain.link([str(source)], ["missing_instruction"], path.name, path, Path(folder))
        missing = ctypes.CDLL(str(path)).missing_instruction
    missing.restype = ctypes.c_char_p
    return [name for name in extensions if missing(f",{name},".encode())]
