"""A kernel on narrow numbers as one of Relay's operators, which fuses with no other."""

from __future__ import annotations

import math
from typing import Any, Dict, List

from tvm import relay, te

from tkd_agent.engines.ansor.graph.rewriting import call_operator, register_operator
from tkd_agent.engines.common.operators import narrow
from tkd_agent.frontend.narrow.kernel import ATTRIBUTE, decode_kernel

NAME = "narrow_kernel"  # which may be a task, as nothing is that begins with "tkd."

_LANES, _FEWEST_LANES = 16, 4


def convert(inputs: Any, attributes: Dict[str, Any], weights: Any) -> Any:
    """Imports the node."""
    kernel = decode_kernel(attributes[ATTRIBUTE])
    return call_operator(NAME, list(inputs), kernel.shape, dtype=kernel.stored_dtype, kernel=kernel.encode())


def name_of(call: Any) -> str:
    """Says what a call of the operator computes."""
    return decode_kernel(call.attrs["kernel"]).name


def _compute(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [narrow.compute(decode_kernel(attributes["kernel"]), inputs)]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    """Each core takes rows of the result, a vector at a time. A window has this only if its task has no program."""
    (output,) = outputs
    schedule = te.create_schedule(output.op)
    if output.op.reduce_axis:
        schedule.cache_write(output, "local")
    last, on_gpu = schedule[output], target.kind.name != "llvm"
    place = _among_threads(last, int(target.max_num_threads)) if on_gpu else _in_vectors(last, output)
    for stage in schedule.stages:
        if getattr(stage.op, "reduce_axis", None):
            stage.compute_at(last, place)
            stage.reorder(*stage.op.reduce_axis, stage.op.axis[-1])
            stage.vectorize(stage.op.axis[-1])
        elif isinstance(stage.op, te.ComputeOp) and not stage.same_as(last):
            stage.compute_inline()
    return schedule


def _in_vectors(stage: Any, output: Any) -> Any:
    *rows, columns = stage.op.axis
    lanes = math.gcd(int(output.shape[-1]), _LANES)
    vectors, lane = stage.split(columns, lanes)
    stage.parallel(stage.fuse(*rows) if math.prod(map(int, output.shape[:-1])) > 1 else vectors)
    if lanes >= _FEWEST_LANES:  # or LLVM is left to make vectors
        stage.vectorize(lane)
    return vectors


def _among_threads(stage: Any, threads: int) -> Any:
    block, thread = stage.split(stage.fuse(*stage.op.axis), threads)
    stage.bind(block, te.thread_axis("blockIdx.x"))
    stage.bind(thread, te.thread_axis("threadIdx.x"))
    return thread


def register() -> None:
    """Defines the operator in Relay."""
    register_operator(NAME, _compute, _schedule, relay.op.OpPattern.OPAQUE, inputs=-1)
