"""Builds scheduled functions. A trial and the final library go through the same passes."""

from __future__ import annotations

import os
from typing import Any, Callable, Dict, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tkd_agent.engines import ENTRY, Argument, Kernel
from tkd_agent.engines.metaschedule.targets import target_of
from tkd_agent.engines.shared import vector_math
from tkd_agent.engines.shared.dialect import cc, dtype_of
from tkd_core.device import Device

_PIPELINE = "tkd"


def _replacing(functions: Dict[str, Callable[[Any], Any]]) -> Any:
    """Scalars too, so that LLVM can vectorise a row that no vector divides."""

    def replace(call: Any) -> Any:
        function = functions.get(getattr(call.op, "name", ""))
        return function(call.args[0]) if function and dtype_of(call).startswith("float32") else call

    def run(function: Any, module: Any, context: Any) -> Any:
        return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, replace)))

    return tirx.transform.prim_func_pass(run, opt_level=0)


def _pipeline() -> Any:
    """TVM would not vectorise a loop that still called erf."""
    lowering, for_host, for_device = tirx.get_tir_pipeline("default")
    early = _replacing({"tirx.erf": vector_math.erf})
    late = _replacing({"tirx.exp": vector_math.exp, "tirx.sigmoid": vector_math.sigmoid, "tirx.tanh": vector_math.tanh})
    return tvm.transform.Sequential([early, lowering, late]), for_host, for_device


def set_up() -> None:
    os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")  # its other compiler needs a further package
    tirx.register_tir_pipeline(_PIPELINE, _pipeline)


def passes(checked: bool = True) -> Any:
    """The common-subexpression pass is quadratic in the size of an unrolled loop, and LLVM does its work again."""
    return tvm.transform.PassContext(3, config={"tirx.disable_cse_tir": True, "tirx.disable_assert": not checked})


def building(device: Device) -> Any:
    """The target and the name of the pipeline."""
    if device.kind == "gpu":
        return target_of(device), "default"
    return tvm.target.Target({**target_of(device).export(), "opt-level": 2}), _PIPELINE


def build(function: Any, device: Device) -> Any:
    with target_of(device), passes(checked=device.kind == "gpu"):  # nvcc is told the current target's architecture
        return tirx.build(tvm.IRModule({ENTRY: function.with_attr("global_symbol", ENTRY)}), *building(device))


def build_kernel(function: Any, arguments: Sequence[Argument], device: Device, path: str) -> Kernel:
    built = build(function, device)
    if device.kind == "gpu":
        built.export_library(path)
        return Kernel(path, tuple(arguments), gpu=True)
    built.write_to_file(path + ".o")
    cc.create_shared(path, [path + ".o"], ["-nostdlib"])
    os.unlink(path + ".o")
    return Kernel(path, tuple(arguments))
