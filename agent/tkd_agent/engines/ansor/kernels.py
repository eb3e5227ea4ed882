"""Lowers and builds single kernels. A trial and the final library go through the same functions."""

from __future__ import annotations

import os
from typing import Any, List, Sequence, Tuple

import tvm
from tvm import auto_scheduler, relay, te
from tvm.contrib import cc

from tkd_agent.engines import Argument, Kernel, Probes
from tkd_agent.engines.ansor import vector_math
from tkd_agent.engines.ansor.describe import with_host
from tkd_agent.engines.ansor.gpu.limits import require_valid
from tkd_core.device import Device, is_cuda

ENTRY = "tkd_kernel"
_STREAMED, _COPIED = 1 << 19, 1 << 18  # elements


def passes(target: str, checked: bool = True) -> Any:
    """The common-subexpression pass is quadratic in the size of an unrolled loop, and LLVM does its work again."""
    return tvm.transform.PassContext(
        3,
        config={
            "tir.disable_cse_tir": True,
            "tir.disable_assert": not checked,
            "tir.add_lower_pass": [] if is_cuda(target) else vector_math.PASSES,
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


def build_probes(device: Device, path: str) -> Probes:
    cores, lanes = device.cores, device.vector_bytes // 4

    def probe(name: str, inputs: List[Any], result: Any, schedule: Any) -> Kernel:
        tensors = [*inputs, result]
        arguments = [Argument("float32", tuple(map(int, t.shape)), t.op.name == "weights") for t in tensors]
        return build_kernel(tvm.lower(schedule, tensors, ENTRY), arguments, device, f"{path}.{name}.so")

    def summing(name: str, source: Any, shape: Sequence[int], turns: int, term: Any) -> Kernel:
        k = te.reduce_axis((0, turns))
        result = te.compute((cores, *shape), lambda core, row, lane: te.sum(term(core, k, row, lane), k))
        schedule = te.create_schedule(result.op)
        sums = schedule[schedule.cache_write(result, "local")]
        schedule[result].parallel(result.op.axis[0])
        sums.compute_at(schedule[result], result.op.axis[0])
        _, row, lane = sums.op.axis
        sums.reorder(*sums.op.reduce_axis, row, lane)
        sums.unroll(row)
        sums.vectorize(lane)
        return probe(name, [source], result, schedule)

    # An outer product that fills three quarters of the registers, from operands that stay in the first cache.
    rows, turns = device.registers * 3 // 8, 1 << 16
    operands = te.placeholder((64, 2 * lanes + rows))
    arithmetic = summing(
        "arithmetic", operands, (rows, 2 * lanes), turns,
        lambda _, k, row, lane: operands[k % 64, 2 * lanes + row] * operands[k % 64, lane],
    )  # fmt: skip
    weights = te.placeholder((cores, _STREAMED // cores // (4 * lanes), 4, lanes), name="weights")
    streaming = summing("streaming", weights, (4, lanes), int(weights.shape[1]), weights)

    source = te.placeholder((cores, _COPIED // cores // lanes, lanes))
    result = te.compute(source.shape, lambda *at: source(*at) + 1)
    schedule = te.create_schedule(result.op)
    schedule[result].parallel(result.op.axis[0])
    schedule[result].vectorize(result.op.axis[2])
    return Probes(
        arithmetic, 2 * cores * rows * 2 * lanes * turns, streaming, probe("copying", [source], result, schedule)
    )
