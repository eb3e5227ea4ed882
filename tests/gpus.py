"""The GPUs that tests can have: any OpenCL device, NVIDIA's compiler with no device, and CUDA emulated on the CPU."""

import ctypes
import os
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import pytest

EMULATOR = Path(__file__).with_name("cuda_on_cpu")


def require(present, remedy):
    """Where everything has been installed, as in CI, what is missing is a failure."""
    if not present:
        (pytest.fail if os.environ.get("TKD_SKIP_NOTHING") else pytest.skip)(remedy)


@lru_cache
def _has_opencl():
    count = "n = ctypes.c_uint(); ctypes.CDLL('libOpenCL.so.1').clGetPlatformIDs(0, None, ctypes.byref(n))"
    asked = subprocess.run([sys.executable, "-c", f"import ctypes; {count}; assert n.value"], capture_output=True)
    return asked.returncode == 0


def require_opencl():
    require(_has_opencl(), "install an OpenCL driver, such as pocl-opencl-icd")


def oclgrind_environment(folder):
    """Returns the environment in which Oclgrind is the only OpenCL device. It reports races and bad reads on stderr."""
    drivers = list(Path("/usr/lib").glob("**/liboclgrind-rt-icd.so"))
    require(drivers, "install oclgrind")
    (folder / "oclgrind.icd").write_text(str(drivers[0]))
    settings = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_LOCAL_MEM_SIZE": str(48 << 10)}
    return {**os.environ, "OCL_ICD_VENDORS": str(folder / "oclgrind.icd"), **settings}


def nvidia_package(name):
    found = [folder for site in sys.path if (folder := Path(site, "nvidia", name)).is_dir()]
    require(found, "install the dev extra on x86-64, for NVIDIA's compiler and headers")
    return found[0]


def has_cuda_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def build_emulator(folder):
    """Returns the environment in which a process finds it as its driver and its toolkit."""
    (folder / "lib").mkdir()
    headers = f"-I{nvidia_package('cuda_runtime') / 'include'}", f'-DDEVICE_HEADER="{EMULATOR / "device.h"}"'
    options = "-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname=libcuda.so.1", "-o", folder / "lib/libcuda.so.1"
    subprocess.run(["g++", *headers, EMULATOR / "driver.cpp", *options, "-ldl"], check=True)
    (folder / "lib/libnvrtc.so").symlink_to("libcuda.so.1")
    return {"CUDA_HOME": str(folder), "LD_LIBRARY_PATH": str(folder / "lib")}
