"""Which TVM is installed, and so which engine runs. Asking loads nothing."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import shlex
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Optional

from tkd_core.errors import InputError, install_command

ANSOR, METASCHEDULE = "ansor", "metaschedule"
TESTED = {ANSOR: "0.19", METASCHEDULE: "0.27"}  # TVM's versions
# Under a later one, that TVM crashes whenever it saves a module.
_SOUND_FFI, _FIRST_UNSOUND_FFI = "0.1.14.post1", (0, 1, 15)


def _folder() -> Optional[Path]:
    found = importlib.util.find_spec("tvm")
    return Path(found.origin).parent if found and found.origin else None


@lru_cache(maxsize=1)
def tvm_version() -> str:
    """Returns the installed TVM's version, or an empty one without a TVM."""
    folder = _folder()
    for file in (folder / "_version.py", folder / "_ffi/libinfo.py") if folder else ():
        with suppress(OSError):
            if found := re.search(r"^__version__ = .*?['\"](.+)['\"]", file.read_text("utf-8"), re.MULTILINE):
                return found[1]
    return ""


def installed_engine() -> str:
    """Returns the engine's name. It raises InputError for a TVM that neither engine can run on."""
    folder, remedy = _folder(), f"run: {install_command(METASCHEDULE)}, or the same with {ANSOR}"
    if folder is None:
        raise InputError(f"TVM is not installed for the agent; {remedy}")
    old, new = (folder / "auto_scheduler").is_dir(), (folder / "s_tir/meta_schedule").is_dir()
    if old and new:
        raise InputError(
            f"two versions of TVM have been installed over each other in {folder}; give each its own environment"
        )
    if not old and not new:
        raise InputError(
            f"TKD drives TVM {' and '.join(TESTED.values())}, and the agent has another; without it, {remedy}"
        )
    if new and tvm_version().startswith(TESTED[METASCHEDULE]):
        _require_sound_ffi()
    return ANSOR if old else METASCHEDULE


def _require_sound_ffi() -> None:
    with suppress(importlib.metadata.PackageNotFoundError):
        ffi = importlib.metadata.version("apache-tvm-ffi")
        if tuple(map(int, re.findall(r"\d+", ffi))) >= _FIRST_UNSOUND_FFI:
            raise InputError(
                f"TVM {tvm_version()} crashes under apache-tvm-ffi {ffi}; "
                f"run: {shlex.quote(sys.executable)} -m pip install apache-tvm-ffi=={_SOUND_FFI}"
            )


def import_tvm() -> None:
    """Today's TVM loads torch wherever it finds it, which would cost each worker seconds and 200 MB."""
    hidden = "torch" not in sys.modules
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        importlib.import_module("tvm")
    finally:
        if hidden:
            del sys.modules["torch"]
