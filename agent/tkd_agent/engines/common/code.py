"""From what TVM builds to the code that the runtime calls.

For every GPU, TVM writes OpenCL C, which both engines can do as pip installs them. CUDA is translated from that text.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable, List, Sequence

import tvm

from tkd_agent.engines.common.dialect import device_source, symbol_of, write_object
from tkd_agent.engines.common.launches import read_launches, with_explicit_launches
from tkd_agent.engines.common.targets import platform_of
from tkd_agent.engines.protocol import NeedsTvm, TrialLibrary
from tkd_agent.graph.emit import write_trial
from tkd_agent.graph.executable import CUDA, Argument, Code
from tkd_agent.runtime.cuda_text import compile_for_cuda
from tkd_core.hardware.device import Device, backend_of, cuda_architecture

Build = Callable[[List[Any]], Any]  # builds a module, with those instruments on its passes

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
    """The code of each function of one module. It is written to a file whose path begins with `stem`."""
    if device.kind == "cpu":
        write_object(build([]), f"{stem}.o")
        if _CALLS_TVM in Path(f"{stem}.o").read_bytes():
            raise NeedsTvm("a kernel calls a function of TVM's runtime")
        return [Code(f"{stem}.o", symbol_of(function)) for function in functions]
    modules: List[Any] = []
    text = device_source(build([_HostCode(modules)]))
    host_code = with_explicit_launches(modules[-1])
    codes = [Code(f"{stem}.module", "", *read_launches(host_code, function)) for function in functions]
    if backend_of(device.target) == CUDA:
        launches = [launch for code in codes for launch in code.launches]
        Path(f"{stem}.module").write_bytes(compile_for_cuda(text, launches, cuda_architecture(device.target)))
    else:
        Path(f"{stem}.module").write_text(text)
    return codes


def link_kernel(code: Code, arguments: Sequence[Argument], device: Device, path: str) -> TrialLibrary:
    """A library of that kernel alone, for a trial. It takes the place of the code's own file."""
    write_trial(code, arguments, platform_of(device), Path(path))
    os.unlink(code.path)
    return TrialLibrary(path, tuple(arguments), gpu=device.kind == "gpu")
