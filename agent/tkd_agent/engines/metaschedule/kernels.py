"""Builds scheduled functions. A trial and the final library go through the same passes."""

from __future__ import annotations

import os
from typing import Any, Callable, Dict, List, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tkd_agent.engines.common import vector_math
from tkd_agent.engines.common.code import generate, link_kernel
from tkd_agent.engines.common.dialect import dtype_of
from tkd_agent.engines.metaschedule.targets import compiler_target
from tkd_agent.engines.protocol import ENTRY, Argument, TrialLibrary
from tkd_agent.graph.executable import Code
from tkd_core.hardware.device import Device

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
    os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")  # for a model that needs TVM; its other needs a package
    os.environ.setdefault("TVM_CUDA_NVCC_NO_FAST_MATH", "1")  # with which pow(-1, 2) is NaN
    tirx.register_tir_pipeline(_PIPELINE, _pipeline)


def build_code(function: Any, device: Device, name: str, stem: str) -> Code:
    """The common-subexpression pass is quadratic in the size of an unrolled loop, and LLVM does its work again.

    Kernels do not test their arguments, which are always the planned ones.
    """

    def build(instruments: List[Any]) -> Any:
        config = {"tirx.disable_cse_tir": True, "tirx.disable_assert": True}
        with target, tvm.transform.PassContext(3, config=config, instruments=instruments):
            return tirx.build(tvm.IRModule({name: function.with_attr("global_symbol", name)}), target, pipeline)

    target, pipeline = compiler_target(device), "default"
    if device.kind == "cpu":
        target, pipeline = tvm.target.Target({**target.export(), "opt-level": 2}), _PIPELINE
    return generate(build, [name], device, stem)[0]


def build_kernel(function: Any, arguments: Sequence[Argument], device: Device, path: str) -> TrialLibrary:
    return link_kernel(build_code(function, device, ENTRY, path), arguments, device, path)
