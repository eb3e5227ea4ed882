"""From what TVM builds to the code that the runtime calls.

Every GPU kernel is OpenCL C, which both engines can write as pip installs them. CUDA is translated from that text.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, List, Sequence

import tvm

from tkd_agent.engines.common.dialect import PREFIX, device_source, symbol_of, write_object
from tkd_agent.engines.common.launches import read_launches, with_explicit_launches
from tkd_agent.engines.protocol import NeedsTvm
from tkd_agent.gpu.formula import DOT
from tkd_agent.gpu.source import Source
from tkd_agent.graph.executable import CUDA, Code, Launch
from tkd_agent.runtime.cuda_text import compile_for_cuda
from tkd_core.hardware.device import Device, backend_of, cuda_architecture

Build = Callable[[List[Any]], Any]  # builds a module, with those instruments on its passes

# Kernels do not test their arguments, which are always the planned ones.
UNTUNED_PASSES = {f"{PREFIX}.disable_assert": True}
# The common-subexpression pass is quadratic in the size of an unrolled loop, and LLVM does its work again.
TUNED_PASSES = {**UNTUNED_PASSES, f"{PREFIX}.disable_cse_tir": True}
LLVM_OPTIONS = {"opt-level": 2}  # level 3 builds more slowly, and its kernels are no faster

# Only CUDA's kernels have this product, but a stand-in for them may run on OpenCL.
_DOT_IN_OPENCL = f"""int {DOT}_plus(int a, int b, int sum) {{
  int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
  return sum + products.s0 + products.s1 + products.s2 + products.s3;
}}
int {DOT}(int a, int b) {{ return {DOT}_plus(a, b, 0); }}
"""
_CALLS_TVM = b"TVMBackendGetFuncFromEnv"


@tvm.instrument.pass_instrument
class _HostCode:
    """Keeps the module as it is before its arguments are packed, which would bury the launches."""

    def __init__(self, modules: List[Any]) -> None:
        self._modules = modules

    def run_before_pass(self, module: Any, info: Any) -> None:
        if info.name.endswith(".MakePackedAPI"):
            self._modules.append(module.clone())


def generate(build: Build, functions: Sequence[str], device: Device, stem: str) -> List[Code]:
    """Builds one module into a file whose path begins with `stem`, and returns the code of each function."""
    if device.kind == "cpu":
        write_object(build([]), f"{stem}.o")
        if _CALLS_TVM in Path(f"{stem}.o").read_bytes():
            raise NeedsTvm("a kernel calls a function of TVM's runtime")
        return [Code(f"{stem}.o", symbol_of(function)) for function in functions]
    modules: List[Any] = []
    text = device_source(build([_HostCode(modules)]))
    host_code = with_explicit_launches(modules[-1])
    codes = [Code(f"{stem}.module", "", *read_launches(host_code, function)) for function in functions]
    _write_module(text, [launch for code in codes for launch in code.launches], device, stem)
    return codes


def compile_written(source: Source, device: Device, stem: str) -> Code:
    """Compiles a GPU kernel that TKD has written."""
    _write_module(source.text, [source.launch], device, stem)
    return Code(f"{stem}.module", launches=(source.launch,), is_pointwise=source.is_pointwise)


def _write_module(text: str, launches: Sequence[Launch], device: Device, stem: str) -> None:
    if backend_of(device.target) == CUDA:
        Path(f"{stem}.module").write_bytes(compile_for_cuda(text, launches, cuda_architecture(device.target)))
    else:
        Path(f"{stem}.module").write_text(_DOT_IN_OPENCL + text if DOT in text else text)
