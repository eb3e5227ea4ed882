"""Compiles CUDA text with NVIDIA's run-time compiler, which is found when it is first needed."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
import re
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Iterator, Optional, Tuple

from tkd_agent.runtime.foreign import foreign_system, version_of
from tkd_core.errors import InputError

_DRIVER = "libcuda.so.1"
_PTX = 1  # CU_JIT_INPUT_PTX
_REMEDY = "set CUDA_HOME to a toolkit that suits the GPU, or pip install nvidia-cuda-nvrtc-cu12, or -cu11"


def _folders() -> Iterator[Path]:
    """The toolkit's first, since a Jetson's driver takes only what its own toolkit compiles. Then NVIDIA's packages."""
    for home in filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]):
        yield from (Path(home, "lib64"), Path(home, "lib"))
    for site in filter(None, sys.path):
        yield from sorted(Path(site).glob("nvidia/cu*/lib"))


def _load(path: Path) -> ctypes.CDLL:
    # NVRTC asks for this one by name, which fails unless it is loaded or on the loader's path.
    for builtins in sorted(path.parent.glob("libnvrtc-builtins.so*"))[:1] if path.is_absolute() else ():
        ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(path))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _version(library: ctypes.CDLL) -> Tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _objection(library: ctypes.CDLL, architecture: Optional[int]) -> Optional[str]:
    """Why it would not do. CUDA 13 has dropped the older GPUs, and a driver takes no code of a later CUDA."""
    count, driver_version = ctypes.c_int(), ctypes.c_int()
    if architecture and hasattr(library, "nvrtcGetSupportedArchs"):
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        library.nvrtcGetSupportedArchs(supported := (ctypes.c_int * count.value)())
        if architecture not in supported:
            return f"cannot compile for sm_{architecture}"
    if foreign_system():  # this machine's driver does not matter
        return None
    with suppress(OSError):
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(driver_version))
    if 0 < driver_version.value // 1000 < _version(library)[0]:
        return f"is too new for a driver of CUDA {driver_version.value // 1000}"
    return None


def _candidates() -> Iterator[Path]:
    yield from (path for folder in _folders() for path in sorted(folder.glob("libnvrtc.so*"))[:1])
    if name := ctypes.util.find_library("nvrtc"):
        yield Path(name)


@lru_cache(maxsize=4)
def _nvrtc(architecture: Optional[int]) -> ctypes.CDLL:
    """The first that suits the GPU and its driver."""
    objections = []
    for path in _candidates():
        try:
            library = _load(path)
            objection = _objection(library, architecture)
        except OSError as error:
            objection = f"does not load ({error})"
        if objection is None:
            return library
        objections.append(f"{path} {objection}")
    raise InputError(f"{objections[0] if objections else 'there is no NVRTC to compile CUDA with'}; {_REMEDY}")


def version(architecture: Optional[int] = None) -> str:
    """Raises InputError if there is no NVRTC for that architecture."""
    return "{}.{}".format(*_version(_nvrtc(architecture)))


def _read(library: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    library[f"nvrtcGet{what}"](program, content)
    return content.raw


def compile_cuda(text: str, architecture: int) -> bytes:
    """The machine code for that architecture, such as 62. There is no fast maths: with it, pow(-1, 2) is NaN.

    Before CUDA 11.1, NVRTC writes only PTX, and the driver finishes the work. With no driver, the result is that PTX.
    So it is for another system whose driver is of an earlier CUDA, and would refuse the machine code.
    """
    return compile_with_log(text, architecture)[0]


def compile_with_log(text: str, architecture: int, *further: str) -> Tuple[bytes, str]:
    """Also returns what the compiler said, under some further options."""
    library, program, system = _nvrtc(architecture), ctypes.c_void_p(), foreign_system()
    driver = version_of(system.cuda) if system and system.cuda else _version(library)
    finishes = _version(library) >= (11, 1) and driver[0] >= _version(library)[0]
    options = [f"--gpu-architecture={'sm' if finishes else 'compute'}_{architecture}".encode(), b"--std=c++14", b"-w"]
    options += map(str.encode, further)
    library.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
    try:
        status = library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        log = _read(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            cause = re.search(r".*\b(error|fatal)\b.*", log)
            said = cause[0] if cause else library.nvrtcGetErrorString(status).decode()
            if "libnvrtc-builtins" in said:  # 10.2 asks by a name that no loaded library has
                raise InputError("NVRTC cannot find libnvrtc-builtins.so; add its folder to LD_LIBRARY_PATH")
            raise RuntimeError(f"NVRTC {version(architecture)} failed for sm_{architecture}: {said}")
        if finishes:
            return _read(library, program, "CUBIN"), log
        ptx = _read(library, program, "PTX")
        return _backdated(ptx, min(driver, _version(library))) if system else _finished(ptx), log
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _backdated(ptx: bytes, cuda: Tuple[int, ...]) -> bytes:
    """A driver refuses PTX of a later version by its first line, though these kernels use nothing that is new."""
    major, minor = cuda
    known = (6, minor + 3) if major == 10 else (major - 4, min(minor, 5))
    return re.sub(rb"(?m)^\.version \S+", b".version %d.%d" % known, ptx, count=1)


@lru_cache(maxsize=1)
def _driver() -> Optional[Tuple[Any, ctypes.c_void_p]]:
    """With the first GPU's context, or None."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    device, context = ctypes.c_int(), ctypes.c_void_p()
    failed = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)
    return None if failed or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) else (driver, context)


def _finished(ptx: bytes) -> bytes:
    found = _driver()
    if found is None:
        return ptx
    (driver, context), linker, code, size = found, ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t()

    def require(status: int) -> None:
        if status:
            raise RuntimeError(f"the CUDA driver could not finish compiling a kernel (error {status})")

    require(driver.cuCtxSetCurrent(context))
    require(driver.cuLinkCreate_v2(0, None, None, ctypes.byref(linker)))
    try:
        require(driver.cuLinkAddData_v2(linker, _PTX, ptx, ctypes.c_size_t(len(ptx)), b"kernel", 0, None, None))
        require(driver.cuLinkComplete(linker, ctypes.byref(code), ctypes.byref(size)))
        return ctypes.string_at(code, size.value)
    finally:
        driver.cuLinkDestroy(linker)
