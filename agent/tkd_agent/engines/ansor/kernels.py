"""Lowers and builds single kernels. A trial and the final library go through the same functions."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, List, Mapping, Optional, Sequence

import tvm
from tvm import auto_scheduler, relay, te, tir

from tkd_agent.engines.ansor.gpu_limits import require_valid
from tkd_agent.engines.ansor.programs import read_state
from tkd_agent.engines.common.code import LLVM_OPTIONS, TUNED_PASSES, generate
from tkd_agent.engines.common.loops import loop_pass, with_loops
from tkd_agent.engines.common.loops.lanes import loads_by_lane
from tkd_agent.engines.common.loops.stack import sums_on_the_stack
from tkd_agent.engines.common.operators import probes, vector_math
from tkd_agent.engines.common.operators.narrow import intrinsics
from tkd_agent.engines.common.operators.top_k import native_top_k
from tkd_agent.engines.common.targets import host_target, opencl_options, platform_of, processor_options
from tkd_agent.engines.protocol import ENTRY
from tkd_agent.graph.executable import Argument, Code
from tkd_core.hardware.device import Device, has_neon
from tkd_core.records.program import Program

_OPENCL_LANES = 1, 2, 3, 4, 8, 16


def _replacing(functions: Mapping[str, Callable[[Any], Any]], vectors: bool) -> Any:
    def replace(call: Any) -> Optional[Any]:
        function = functions.get(getattr(call.op, "name", ""))
        suits = call.dtype.startswith("float32x") if vectors else call.dtype == "float32"
        return function(call.args[0]) if function and suits else None

    def run(function: Any, module: Any, context: Any) -> Any:
        return function.with_body(tir.stmt_functor.ir_transform(function.body, None, replace, ["tir.Call"]))

    return tir.transform.prim_func_pass(run, opt_level=0)


# By the phase of lowering that they follow.
_PASSES = [
    (1, _replacing(vector_math.BEFORE_VECTORS, vectors=False)),
    (3, _replacing(vector_math.AFTER_VECTORS, vectors=True)),
    (3, sums_on_the_stack),
]


@tir.transform.prim_func_pass(opt_level=0)
def _only_opencl_vectors(function: Any, module: Any, context: Any) -> Any:
    """Ansor may fetch five halves at once, and TVM would write a vload5. Such a loop is unrolled instead."""

    def mend(loop: Any) -> Optional[Any]:
        if loop.kind != tir.ForKind.VECTORIZED or getattr(loop.extent, "value", 1) in _OPENCL_LANES:
            return None
        return tir.For(loop.loop_var, loop.min, loop.extent, tir.ForKind.UNROLLED, loop.body)

    return function.with_body(tir.stmt_functor.ir_transform(function.body, None, mend, ["tir.For"]))


@lru_cache(maxsize=8)
def compiler_target(device: Device) -> Any:
    """Returns the target for which the device's kernels are compiled."""
    if device.kind == "gpu":
        return tvm.target.Target(opencl_options(device), host=host_target())
    options = {**tvm.target.Target(device.target).export(), **processor_options(device)}
    return tvm.target.Target(options, host=options)


def _lowering(device: Device, arguments: Sequence[Argument] = ()) -> Any:
    """Returns the context in which the kernels of a tuned library are lowered."""
    added = [(1, _only_opencl_vectors)]
    if device.kind == "cpu":
        added = [(1, loop_pass(device, arguments)), *_PASSES, (3, intrinsics.lower(platform_of(device).instructions))]
    if arguments and has_neon(device):
        added.append((3, loads_by_lane))
    return tvm.transform.PassContext(3, config={**TUNED_PASSES, "tir.add_lower_pass": added})


def layout_option(packs: bool) -> int:
    """Returns Ansor's number for whether a task's weights arrive packed."""
    options = auto_scheduler.LayoutRewriteOption
    return int(options.REWRITE_FOR_PRE_TRANSFORMED if packs else options.NO_REWRITE)


def lower_program(dag: Any, program: Program, device: Device, name: str, arguments: Sequence[Argument] = ()) -> Any:
    """Returns a module with the one function `name`. It takes its weights packed, if the program's heading says so."""
    schedule, tensors = dag.apply_steps_from_state(read_state(program), program.heading.layout_option)
    with _lowering(device, arguments):
        return tvm.lower(schedule, list(tensors), name)


def lower_fixed(function: Any, device: Device, name: str) -> Any:
    """Lowers a fused Relay function, with the schedule that its operators bring."""
    target = compiler_target(device)
    with native_top_k(), _lowering(device), target:
        try:
            (lowered,) = relay.backend.te_compiler.get().lower(function, target).funcs.functions.values()
        except RuntimeError as error:
            raise (error.__context__ or error) from None  # TVM buries the cause under a listing of the function
    return tvm.IRModule({name: lowered.with_attr("global_symbol", name).without_attr("target")})


def build_lowered(module: Any, target: Any) -> Any:
    """Does the second half of `tvm.build`. Its first would lower the module again, and drop the allocations' notes."""
    host = target.host or target
    modules = {tvm.target.Target(target, host): module}
    return tvm.get_global_func("driver.tir_to_runtime")(modules, host)


def build_code(module: Any, device: Device, name: str, stem: str) -> Code:
    """Compiles a lowered module with the one function `name`."""

    def build(instruments: List[Any]) -> Any:
        with tvm.transform.PassContext(3, config=TUNED_PASSES, instruments=instruments):
            return build_lowered(module, target)

    require_valid(module, device)
    target = compiler_target(device)
    if device.kind == "cpu":
        target = tvm.target.Target({**target.host.export(), **LLVM_OPTIONS})
    return with_loops(generate(build, [name], device, stem)[0], module[name])


def lower_probe(tensors: List[Any], device: Device) -> Any:
    """Gives each core, or thread, one index of the first axis, and keeps its sums in registers."""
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
    with _lowering(device):
        return tvm.lower(schedule, tensors, ENTRY)
