"""Builds scheduled functions. A trial and the final library go through the same passes."""

from __future__ import annotations

import os
from typing import Any, Callable, List, Mapping

import tvm
import tvm_ffi
from tvm import tirx

from tkd_agent.engines.common.code import LLVM_OPTIONS, TUNED_PASSES, generate
from tkd_agent.engines.common.dialect import dtype_of
from tkd_agent.engines.common.operators import vector_math
from tkd_agent.engines.metaschedule.targets import compiler_target
from tkd_agent.graph.executable import Code
from tkd_core.hardware.device import Device

_PIPELINE = "tkd"


def _replacing(functions: Mapping[str, Callable[[Any], Any]]) -> Any:
    """Scalars too, so that LLVM can vectorise a row that no vector divides."""

    def replace(call: Any) -> Any:
        function = functions.get(getattr(call.op, "name", ""))
        return function(call.args[0]) if function and dtype_of(call).startswith("float32") else call

    def run(function: Any, module: Any, context: Any) -> Any:
        return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, replace)))

    return tirx.transform.prim_func_pass(run, opt_level=0)


def _pipeline() -> Any:
    lowering, for_host, for_device = tirx.get_tir_pipeline("default")
    early, late = _replacing(vector_math.BEFORE_VECTORS), _replacing(vector_math.AFTER_VECTORS)
    return tvm.transform.Sequential([early, lowering, late]), for_host, for_device


def set_up() -> None:
    """Registers the pipeline that puts in TKD's vector functions. A process does this once."""
    os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")  # for a model that needs TVM; its other needs a package
    os.environ.setdefault("TVM_CUDA_NVCC_NO_FAST_MATH", "1")  # with which pow(-1, 2) is NaN
    tirx.register_tir_pipeline(_PIPELINE, _pipeline)


def build_code(function: Any, device: Device, name: str, stem: str) -> Code:
    """Compiles a scheduled function as the kernel `name`."""

    def build(instruments: List[Any]) -> Any:
        with target, tvm.transform.PassContext(3, config=TUNED_PASSES, instruments=instruments):
            return tirx.build(tvm.IRModule({name: function.with_attr("global_symbol", name)}), target, pipeline)

    target, pipeline = compiler_target(device), "default"
    if device.kind == "cpu":
        target, pipeline = tvm.target.Target({**target.export(), **LLVM_OPTIONS}), _PIPELINE
    return generate(build, [name], device, stem)[0]
