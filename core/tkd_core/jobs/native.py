"""The names of a native library's files and functions, and the header that travels at its end."""

from __future__ import annotations

import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Dict, Optional, Union

from tkd_core.errors import InputError
from tkd_core.system.limits import DATABASE_BYTES

DEFAULT_NAME = "model"
HEADER_START = b"/* A neural network that TKD has compiled."
KERNELS = "kernels.json"  # in the archive at a library's end: what each of its kernels computes
DECISION = "decision.json"  # there too, and beside it: the algorithms and the schedules that it was built from

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
_DAMAGE = zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error
# With these, a function such as NAME_create, or a file, would take the place of the C library's or of the default's.
_TAKEN = {
    "aio", "clnt", "cnd", "epoll", "memfd", "mtx", "pthread", "sem", "svc", "thrd", "timer", "tss",
    "c", "dl", "m", "rt", "math", "stddef", "stdint", "stdio", "stdlib", "string", "time", "tkd",
}  # fmt: skip


def check_name(name: str) -> None:
    """Refuses a --name from which no C names and file names can be made."""
    if not _NAME.fullmatch(name):
        raise InputError(f"--name is {name!r}; give up to 40 letters, digits and underscores, with a letter first")
    if name in _TAKEN:
        raise InputError(f"--name is {name!r}, which would clash with a name that C programs have; give another")


def prefix_of(name: str) -> str:
    """Returns what the library's C functions begin with."""
    return "tkd" if name == DEFAULT_NAME else name


def library_file(name: str) -> str:
    """Returns the file name of the library with this --name."""
    return f"lib{name}.so"


def header_file(name: str) -> str:
    """Returns the file name of its header."""
    return f"{name}.h"


def attachments(library: Union[Path, IO[bytes]]) -> Dict[str, bytes]:
    """Returns the files in the zip archive at a library's end, if it has a sound one."""
    with suppress(*_DAMAGE), zipfile.ZipFile(library) as end:
        wanted = [member for member in end.infolist()[:8] if member.file_size <= DATABASE_BYTES]
        return {member.filename: end.open(member).read(DATABASE_BYTES) for member in wanted}
    return {}


def name_among(files: Dict[str, bytes]) -> Optional[str]:
    """Returns the library's name, by its header, or None for a library that only TVM runs."""
    return next((file[:-2] for file in files if file.endswith(".h") and _NAME.fullmatch(file[:-2])), None)
