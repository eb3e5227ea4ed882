"""Compiles the runtime, and links libraries, with the machine's C compiler or one for another system."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import uuid
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, List, Sequence

from tkd_agent.runtime import glibc
from tkd_agent.runtime.foreign import foreign_system
from tkd_core.errors import InputError

if TYPE_CHECKING:
    from tkd_agent.runtime.systems import System

SOURCES = Path(__file__).with_name("c")
FLAGS = "-std=gnu11", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"

_BACKENDS = {
    "cpu": ("cpu.c", "kernels.c", "pool.c", "instructions.c", "recurrence.c", "top_k.c"),
    "opencl": ("opencl.c",),
    "cuda": ("cuda.c",),
}
_DEBIAN = {"aarch64": "arm64", "x86_64": "amd64"}


def compiler_for(machine: str) -> List[str]:
    """Returns the command of a C compiler, or raises InputError. CC may hold flags too, such as a sanitizer's."""
    if machine != platform.machine():
        command = shlex.split(os.environ.get("TKD_CROSS_CC") or f"{machine}-linux-gnu-gcc")
        if not command or shutil.which(command[0]) is None:
            packages = f"gcc-{machine.replace('_', '-')}-linux-gnu libc6-dev-{_DEBIAN[machine]}-cross"
            raise InputError(
                f"there is no C compiler for {machine} here; run: sudo apt install {packages}, or set TKD_CROSS_CC"
            )
        return command
    command = shlex.split(os.environ.get("CC") or "cc")
    if not command or shutil.which(command[0]) is None:
        raise InputError("there is no C compiler to link with on the agent's machine; install gcc, or set CC")
    return command


def _compiler() -> List[str]:
    system = foreign_system()
    return compiler_for(system.machine if system else platform.machine())


def _run(arguments: Sequence[str], folder: Path) -> str:
    done = subprocess.run([*_compiler(), *FLAGS, *arguments], cwd=folder, capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr or f"the C compiler ended with status {done.returncode}")
    return done.stdout.strip()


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
    _run(["-shared", linking, *files, "-o", str(path.resolve()), *_c_library(path.parent)], scratch)


def link_program(source: Path, path: Path) -> None:
    """Compiles a program from one C file."""
    _run([str(source), "-Wl,--as-needed", "-o", str(path.resolve()), *_c_library(path.parent)], path.parent)


def c_library_file(name: str) -> Path:
    """Returns where the compiler has one of the C library's files, such as its loader."""
    return Path(os.path.normpath(_run([f"-print-file-name={name}"], SOURCES)))


def _c_library(folder: Path) -> List[str]:
    """Returns the linker's arguments for it. Another system's is a set of stubs, which are made once in `folder`."""
    system = foreign_system()
    if system is None:
        return ["-pthread", "-lm", "-ldl"]
    stubs = folder.resolve() / f"glibc-{system.glibc}-{system.machine}"
    if not stubs.exists():
        with tempfile.TemporaryDirectory(dir=stubs.parent) as scratch:
            (draft := Path(scratch, "stubs")).mkdir()
            _write_stubs(system, draft)
            with suppress(OSError):  # another worker has been quicker
                draft.rename(stubs)
    return ["-nodefaultlibs", "-lgcc", "-l:libc_nonshared.a", *map(str, sorted(stubs.glob("*.so.*")))]


def _write_stubs(system: System, folder: Path) -> None:
    objdump, environment = _run(["-print-prog-name=objdump"], folder), {**os.environ, "LC_ALL": "C"}
    tables = {
        name: subprocess.check_output([objdump, "-T", c_library_file(name)], env=environment, text=True)
        for name in (*glibc.LIBRARIES, glibc.LOADERS[system.machine])
    }
    for name, symbols in glibc.symbols_up_to(system.glibc, tables).items():
        if symbols:
            (folder / "stub.s").write_text(glibc.stub_assembly(symbols))
            (folder / "versions").write_text(glibc.version_script(symbols))
            linking = f"-Wl,--version-script=versions,-soname={name},-z,noexecstack"
            _run(["-shared", "-nostdlib", linking, "stub.s", "-o", name], folder)
