"""An emulated Arm board: a C program that runs a library there, and what that library asks of its system."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path
from typing import Tuple

from tkd_agent.runtime.systems import version_of

ROOT = Path(__file__).resolve().parents[2]
# The oldest C library for 64-bit Arm, which `make` fetches. What loads on it loads on every board.
OLD_ROOT = ROOT / "build/glibc-2.17/aarch64-conda-linux-gnu/sysroot"


def newest_glibc(library: Path) -> Tuple[int, ...]:
    """Returns the latest version among the symbols that a library needs."""
    headers = subprocess.check_output(["aarch64-linux-gnu-objdump", "-p", library], text=True)
    return max(map(version_of, re.findall(r"GLIBC_([\d.]+)", headers)))
