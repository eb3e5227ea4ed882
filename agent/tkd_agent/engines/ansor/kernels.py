"""Lowers and builds single kernels. A trial and the final library go through the same functions."""

from __future__ import annotations

import os
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import tvm
from tvm import auto_scheduler, relay, te, tir
from tvm.contrib import cc

from tkd_agent.engines import ENTRY, Argument, Kernel
from tkd_agent.engines.ansor.describe import with_host
from tkd_agent.engines.ansor.gpu_limits import require_valid
from tkd_agent.engines.shared import probes, vector_math
from tkd_core.device import Device, is_cuda


def _replacing(functions: Dict[str, Callable[[Any], Any]], vectors: bool) -> Any:
    def replace(call: Any) -> Optional[Any]:
        function = functions.get(getattr(call.op, "name", ""))
        suits = call.dtype.startswith("float32x") if vectors else call.dtype == "float32"
        return function(call.args[0]) if function and suits else None

    def run(function: Any, module: Any, context: Any) -> Any:
        return function.with_body(tir.stmt_functor.ir_transform(function.body, None, replace, ["tir.Call"]))

    return tir.transform.prim_func_pass(run, opt_level=0)


# By the phase of lowering that they follow. TVM would not vectorise a loop that still called erf.
_PASSES = [
    (1, _replacing({"tir.erf": vector_math.erf}, vectors=False)),
    (
        3,
        _replacing(
            {"tir.exp": vector_math.exp, "tir.sigmoid": vector_math.sigmoid, "tir.tanh": vector_math.tanh}, vectors=True
        ),
    ),
]


def passes(target: str, checked: bool = True) -> Any:
    """The common-subexpression pass is quadratic in the size of an unrolled loop, and LLVM does its work again."""
    return tvm.transform.PassContext(
        3,
        config={
            "tir.disable_cse_tir": True,
            "tir.disable_assert": not checked,
            "tir.add_lower_pass": [] if is_cuda(target) else _PASSES,
        },
    )


def layout_option(packs: bool) -> int:
    options = auto_scheduler.LayoutRewriteOption
    return int(options.REWRITE_FOR_PRE_TRANSFORMED if packs else options.NO_REWRITE)


def lower_program(dag: Any, state: Any, packs: bool, target: str, name: str) -> Tuple[Any, List[Any]]:
    """The module, and its arguments, in which packed weights have their new shape."""
    schedule, tensors = dag.apply_steps_from_state(state, layout_option(packs))
    with passes(target):
        return tvm.lower(schedule, list(tensors), name), list(tensors)


def lower_fixed(function: Any, target: str, name: str) -> Any:
    """A fused Relay function, with the schedule that its operators bring."""
    with passes(target), tvm.target.Target(target):
        try:
            (lowered,) = relay.backend.te_compiler.get().lower(function, target).funcs.functions.values()
        except RuntimeError as error:
            raise (error.__context__ or error) from None  # TVM buries the cause under a listing of the function
    return tvm.IRModule({name: lowered.with_attr("global_symbol", name).without_attr("target")})


def build(module: Any, target: str, checked: bool = True) -> Any:
    """`checked` kernels test their arguments. That is a third of a trial's build, and no part of its loops."""
    with passes(target, checked):
        return tvm.build(module, target=with_host(target) if is_cuda(target) else f"{target} -opt-level=2")


def build_kernel(module: Any, arguments: Sequence[Argument], device: Device, path: str) -> Kernel:
    if device.kind == "gpu":
        require_valid(module, device)
        build(module, device.target).export_library(path)
        return Kernel(path, tuple(arguments), gpu=True)
    build(module, device.target, checked=False).save(path + ".o")
    cc.create_shared(path, [path + ".o"], ["-nostdlib"])
    os.unlink(path + ".o")
    return Kernel(path, tuple(arguments))


def lower_probe(tensors: List[Any], device: Device) -> Any:
    result, on_gpu = tensors[-1], device.kind == "gpu"
    schedule = te.create_schedule(result.op)
    sums = schedule[schedule.cache_write(result, "local")] if result.op.reduce_axis else None
    stage, worker = schedule[result], schedule[result].op.axis[0]
    if on_gpu:
        block, worker = stage.split(worker, probes.GPU_THREADS)
        stage.bind(block, te.thread_axis("blockIdx.x"))
        stage.bind(worker, te.thread_axis("threadIdx.x"))
    else:
        stage.parallel(worker)
    if sums is not None:
        sums.compute_at(stage, worker)
        _, row, lane = sums.op.axis
        sums.reorder(*sums.op.reduce_axis, row, lane)
        sums.unroll(row)
        (sums.unroll if on_gpu else sums.vectorize)(lane)
    elif not on_gpu:
        stage.vectorize(result.op.axis[-1])
    return tvm.lower(schedule, tensors, ENTRY)
