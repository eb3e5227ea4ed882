"""Guards against an ONNX Runtime that corrupts its memory on an Arm board whose power mode turns cores off.

It sizes a table by the number of cores and indexes it by their numbers, as it starts. No session option avoids that.
Some numberings do no harm, so a child process finds out, and only a crash there is refused.
"""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Optional

from tkd_core.errors import InputError

_FIRST_SOUND = 1, 27
_TRIAL = (
    "import onnxruntime, onnxruntime.datasets as examples; "
    "onnxruntime.InferenceSession(examples.get_example('sigmoid.onnx'), providers=['CPUExecutionProvider'])"
)


def hazard() -> Optional[str]:
    """Return the cause and the remedy if this machine and its ONNX Runtime are such a pair. It loads nothing."""
    if platform.machine() != "aarch64":
        return None
    offline, version = _offline_cores(), _installed_version()
    if not offline or not version or tuple(map(int, re.findall(r"\d+", version))) >= _FIRST_SOUND:
        return None
    return (
        f"cores {offline} are offline, which can crash ONNX Runtime {version}; turn every core on with a power mode "
        f"from `sudo nvpmodel`, or install onnxruntime {'.'.join(map(str, _FIRST_SOUND))} or later"
    )


def require_sound_runtime() -> None:
    """Raise InputError if loading ONNX Runtime would crash this process."""
    if (cause := hazard()) and _crashes():
        raise InputError(f"ONNX Runtime crashes as it starts: {cause}")


@lru_cache(maxsize=1)
def _crashes() -> bool:
    trial = subprocess.run([sys.executable, "-c", _TRIAL], stdin=subprocess.DEVNULL, capture_output=True, cwd=os.sep)
    return trial.returncode < 0


def _offline_cores() -> str:
    try:
        return Path(os.environ.get("TKD_SYSROOT", "/"), "sys/devices/system/cpu/offline").read_text().strip()
    except (OSError, UnicodeError):
        return ""


def _installed_version() -> str:
    for package in ("onnxruntime", "onnxruntime-gpu"):
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(package)
    return ""
