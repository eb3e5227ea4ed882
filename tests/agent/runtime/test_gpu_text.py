"""The runtime's declarations beside the vendors' own headers, and the translation of OpenCL C to CUDA."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpus import build_emulator, nvidia_package, require
from tkd_agent.runtime.toolchain import FLAGS, SOURCES

pytestmark = pytest.mark.engine  # for the packages that an engine's environment has

# In the forms that TVM writes, with a vector of three halves, which TVM's own CUDA generator refuses.
KERNEL = """
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#else
#error "Half precision floating point not supported by OpenCL implementation on your device."
#endif
__kernel void lanes(__global float* restrict x, __global float* restrict y, int shift);
__kernel void lanes(__global float* restrict x, __global float* restrict y, int shift) {
  __local half staged[8];
  char signs[1];
  int at = (convert_int(get_local_id(0))) * 3;
  vstore3(convert_half3(vload3(0, x + at)), 0, staged + at);
  barrier(CLK_LOCAL_MEM_FENCE);
  half3 other = vload3(0, (__local half*)staged + (3 - at));
  other = max((half3)(other * other), (half3)((half3)((half)2.000000e+00f, (half)0.000000e+00f, (half)0.000000e+00f)));
  vstore3(convert_float3(other), 0, y + at);
  if (at == 0) {
    int4 _1 = ((int4)((3)+(-1*0), (3)+(-1*1), (3)+(-1*2), (3)+(-1*3)));
    float4 gathered = ((float4)(x[_1.s0],x[_1.s1],x[_1.s2],x[_1.s3]));
    vstore4(select(gathered, ((float4)(7.0f, 7.0f, 7.0f, 7.0f)), gathered < vload4(0, x)), 0, y + shift);
    signs[0] = convert_char(x[0]);
    y[6] = pow(x[0], 2.000000e+00f) + convert_float(signs[0]) + as_float(1065353216);
  }
}
"""
COMPILE = """
import sys
from pathlib import Path
import numpy
from tkd_agent.graph.emit import write_trial
from tkd_agent.graph.executable import *
from tkd_agent.runtime.binding import Library
from tkd_agent.runtime.cuda_text import compile_for_cuda
launches = (Launch("lanes", (1, 1, 1), (2, 1, 1), (Operand(0), Operand(1), Operand(None, 7, 4))),)
Path("module").write_bytes(compile_for_cuda(sys.stdin.read(), launches, 62))
"""
RUN = """
code = Code(str(Path("module").resolve()), "", launches)
write_trial(code, [Argument("float32", (11,))] * 2, Platform(CUDA), Path("lanes.so"), 1)
x = numpy.array([-3, 2, 0.5, 1, -4, 0.1, 0, 0, 0, 0, 0], "f4")
numpy.save("y", Library(Path("lanes.so"))({"0": x, "1": 0 * x})[0])
"""


def test_the_cuda_texts_numbers_are_right_when_it_runs_on_the_cpu(tmp_path):
    environment = {**os.environ, **build_emulator(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", COMPILE + RUN], input=KERNEL.encode(), cwd=tmp_path, env=environment, check=True
    )
    expected = [2, 16, np.float16(0.1) ** 2, 9, 4, 0.25, 9 - 3 + 1, 1, 7, 2, 7]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.array(expected, "f4"))


@pytest.mark.parametrize(
    ("text", "words"), [(KERNEL, b""), (KERNEL.replace("pow(", "power("), b'"power" is undefined')]
)
def test_nvrtc_writes_machine_code_for_a_tx2_or_says_why_not(tmp_path, text, words):
    environment = {**os.environ, "CUDA_HOME": str(nvidia_package("cuda_nvrtc"))}
    command = sys.executable, "-c", COMPILE
    done = subprocess.run(command, input=text.encode(), cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, words in done.stderr) == (int(bool(words)), True), done.stderr
    assert words or (tmp_path / "module").read_bytes().startswith(b"\x7fELF")


def test_an_nvrtc_that_does_not_suit_the_gpu_or_its_driver_is_passed_over(tmp_path):
    def version(architecture, **environment):
        command = sys.executable, "-c", f"from tkd_agent.runtime.nvrtc import version; print(version({architecture}))"
        done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr

    newer, old_driver = str(nvidia_package("cuda_nvrtc")), build_emulator(tmp_path)["LD_LIBRARY_PATH"]
    assert version(62, CUDA_HOME=newer) == "11.8"
    assert "cannot compile for sm_21; set CUDA_HOME" in version(21, CUDA_HOME=newer)
    assert version(62, CUDA_HOME=newer, LD_LIBRARY_PATH=old_driver) == "10.2"  # the emulation's, on the loader's path
    (tmp_path / "lib/libnvrtc.so").unlink()
    assert "too new for a driver of CUDA 10" in version(62, CUDA_HOME=newer, LD_LIBRARY_PATH=old_driver)


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
def test_the_runtime_compiles_against_the_vendors_own_header(backend):
    if backend == "opencl":
        require(Path("/usr/include/CL/cl.h").exists(), "install opencl-c-headers")
    headers = [f"-I{nvidia_package('cuda_runtime') / 'include'}"] if backend == "cuda" else []
    subprocess.run(
        ["cc", *FLAGS, *headers, "-DTKD_VENDOR_HEADERS", "-fsyntax-only", SOURCES / f"{backend}.c"], check=True
    )
