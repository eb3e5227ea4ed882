"""Builds scheduled functions. A trial and the final library go through the same passes."""

from __future__ import annotations

import os
from typing import Any, Callable, List, Mapping, Sequence

import tvm
from tvm import s_tir, tirx

from tkd_agent.engines.common.code import LLVM_OPTIONS, TUNED_PASSES, generate
from tkd_agent.engines.common.dialect import dtype_of, map_nodes
from tkd_agent.engines.common.loops import loop_pass, with_loops
from tkd_agent.engines.common.loops.lanes import loads_by_lane
from tkd_agent.engines.common.loops.stack import sums_on_the_stack
from tkd_agent.engines.common.operators import vector_math
from tkd_agent.engines.common.operators.narrow import intrinsics
from tkd_agent.engines.common.targets import features_of
from tkd_agent.engines.metaschedule.targets import compiler_target
from tkd_agent.graph.executable import Argument, Code
from tkd_core.hardware.device import Device, has_neon

_PIPELINE, _NEON_PIPELINE = "tkd", "tkd-neon"


def _replacing(functions: Mapping[str, Callable[[Any], Any]]) -> Any:
    """Scalars too, so that LLVM can vectorise a row that no vector divides."""

    def replace(call: Any) -> Any:
        function = functions.get(getattr(call.op, "name", ""))
        return function(call.args[0]) if function and dtype_of(call).startswith("float32") else call

    def run(function: Any, module: Any, context: Any) -> Any:
        return function.with_body(map_nodes(function.body, tvm.ir.Call, replace))

    return tirx.transform.prim_func_pass(run, opt_level=0)


def _pipeline(*last: Any) -> Any:
    lowering, for_host, for_device = tirx.get_tir_pipeline("default")
    early, late = _replacing(vector_math.BEFORE_VECTORS), _replacing(vector_math.AFTER_VECTORS)
    narrow = intrinsics.lower(features_of(tvm.target.Target.current()))
    return tvm.transform.Sequential([early, lowering, late, sums_on_the_stack, narrow, *last]), for_host, for_device


def set_up() -> None:
    """Registers the pipeline that puts in TKD's vector functions. A process does this once."""
    os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")  # for a model that needs TVM; its other needs a package
    os.environ.setdefault("TVM_CUDA_NVCC_NO_FAST_MATH", "1")  # with which pow(-1, 2) is NaN
    intrinsics.register()
    tirx.register_tir_pipeline(_PIPELINE, _pipeline)
    tirx.register_tir_pipeline(_NEON_PIPELINE, lambda: _pipeline(loads_by_lane))


def _flattened(module: Any) -> Any:
    """Runs the first of the pipeline's passes, which have nothing left to do when it runs them again."""
    passes = s_tir.transform
    return tvm.transform.Sequential([
        passes.CanonicalizeLoop(), passes.LowerInitBlock(), passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(), passes.CompactBufferAllocation(), passes.LowerMatchBuffer(),
        passes.StmtSimplify(), passes.LowerOpaqueBlock(), tirx.transform.FlattenBuffer(),
    ])(module)  # fmt: skip


def build_code(function: Any, device: Device, name: str, stem: str, arguments: Sequence[Argument] = ()) -> Code:
    """Compiles a scheduled function as the kernel `name`. A tuned one's `arguments` say which are its weights."""

    def build(instruments: List[Any]) -> Any:
        with target, tvm.transform.PassContext(3, config=TUNED_PASSES, instruments=instruments):
            return tirx.build(module, target, pipeline)

    module = tvm.IRModule({name: function.with_attr("global_symbol", name)})
    target, pipeline = compiler_target(device), "default"
    if device.kind == "cpu":
        target = tvm.target.Target({**target.export(), **LLVM_OPTIONS})
        pipeline = _NEON_PIPELINE if arguments and has_neon(device) else _PIPELINE
        module = loop_pass(device, arguments)(_flattened(module))
    return with_loops(generate(build, [name], device, stem)[0], module[name])
