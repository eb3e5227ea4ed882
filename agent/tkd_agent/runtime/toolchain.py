"""Compiles the runtime, and links libraries, with the machine's C compiler."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import uuid
from functools import lru_cache
from pathlib import Path
from typing import List, Sequence

from tkd_core.errors import InputError

SOURCES = Path(__file__).with_name("c")
FLAGS = "-std=gnu11", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"

_BACKENDS = {
    "cpu": ("cpu.c", "kernels.c", "pool.c", "instructions.c", "recurrence.c", "top_k.c"),
    "opencl": ("opencl.c",),
    "cuda": ("cuda.c",),
}


def _compiler() -> List[str]:
    """CC may hold flags too, such as a sanitizer's."""
    command = shlex.split(os.environ.get("CC") or "cc")
    if not command or shutil.which(command[0]) is None:
        raise InputError("there is no C compiler to link with on the agent's machine; install gcc, or set CC")
    return command


def _run(arguments: Sequence[str], folder: Path) -> None:
    done = subprocess.run([*_compiler(), *FLAGS, *arguments], cwd=folder, capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr or f"the C compiler ended with status {done.returncode}")


@lru_cache(maxsize=1)
def _sources_digest() -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))).digest()


def runtime_object(backend: str, folder: Path) -> Path:
    """The runtime with one back end. It is compiled once for all the libraries in `folder`."""
    version = hashlib.sha256(_sources_digest() + repr(_compiler()).encode()).hexdigest()[:8]
    path = folder.resolve() / f"runtime-{backend}-{version}.o"
    if not path.exists():
        draft = path.with_suffix(f".{uuid.uuid4().hex}.o")  # another worker may be at the same work
        sources = [str(SOURCES / name) for name in ("model.c", *_BACKENDS[backend])]
        _run(["-O2", "-fvisibility=hidden", "-r", "-nostdlib", *sources, "-o", str(draft)], folder)
        draft.replace(path)
    return path


def compile_object(source: Path, path: Path, instructions: Sequence[str] = ()) -> None:
    """Compiles a kernel that TKD has written in C. Its loops must not become calls of memcpy, which cost more.

    `instructions` are LLVM's names for the extensions that it may use. Every 64-bit Arm processor has its vectors.
    """
    flags = "-O3", "-fno-builtin", "-fvisibility=hidden", *(["-mavx2"] if "avx2" in instructions else [])
    _run([*flags, "-c", str(source.resolve()), "-o", str(path.resolve())], path.parent)


def link(files: Sequence[str], exported: Sequence[str], soname: str, path: Path, scratch: Path) -> None:
    """A shared library that needs only the C library, and shows only `exported`, so that several can meet."""
    (scratch / "exports").write_text(f"{{ global: {'; '.join(exported)}; local: *; }};")
    linking = f"-Wl,--version-script=exports,-soname={soname},-Bsymbolic,--no-undefined,--as-needed,-z,noexecstack"
    _run(["-shared", linking, *files, "-o", str(path.resolve()), "-pthread", "-lm", "-ldl"], scratch)
