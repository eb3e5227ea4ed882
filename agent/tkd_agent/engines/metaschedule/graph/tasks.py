"""The task of a fused function."""

from __future__ import annotations

import hashlib
from typing import Any, Optional, Sequence

import tvm
import tvm_ffi

from tkd_agent.engines.metaschedule.functions import as_argument, blocks_of, position_of, reductions_of, saved
from tkd_agent.engines.metaschedule.traces import workload_of
from tkd_agent.graph.fused import TaskDefinition
from tkd_core.hardware.device import Device


def digest(function: Any) -> str:
    """Traces go by the names of blocks, which TVM's own hash leaves out."""
    names = [block.name_hint for block in blocks_of(function)]
    return hashlib.sha256(repr([tvm_ffi.structural_hash(function), names]).encode()).hexdigest()[:16]


def _packable(function: Any, main: Any, constants: Sequence[bool]) -> Optional[int]:
    """The position of a constant that only `main` reads, and whose every element serves many columns' sums."""
    if len(main.reads) != 2:
        return None
    (data, weights), column = main.reads, main.iter_vars[-1 - reductions_of(main)].var
    position = position_of(weights.source, function.params)
    readers = [block for block in blocks_of(function) if any(r.source.same_as(weights.source) for r in block.reads)]
    plain = all(isinstance(span.min, (tvm.ir.Var, tvm.tirx.IntImm)) for span in weights.region)
    by_column = any(position_of(column, tvm.tirx.analysis.undefined_vars(span.min)) is not None for span in data.region)
    return (
        position
        if position is not None and constants[position] and len(readers) == 1 and plain and not by_column
        else None
    )


def define_task(function: Any, constants: Sequence[bool], device: Device) -> Optional[TaskDefinition]:
    """A function with no reduction has no task. Nor, on a CPU, does one with several, such as a softmax."""
    reducing, on_gpu = [block for block in blocks_of(function) if reductions_of(block)], device.kind == "gpu"
    if not reducing or (len(reducing) > 1 and not on_gpu):
        return None
    main, packed = reducing[0], None if on_gpu else _packable(function, reducing[0], constants)
    function = function if packed is None else function.with_attr("layout_free_buffers", [packed])
    workload = workload_of(function)
    if workload is None:
        return None
    fixed = all(isinstance(axis.dom.extent, tvm.tirx.IntImm) for axis in main.iter_vars)
    return TaskDefinition(
        key=f"metaschedule-{digest(function)}",
        computation=workload.computation,
        arguments=tuple(
            as_argument(each, n < len(constants) and constants[n]) for n, each in enumerate(function.params)
        ),
        saved=saved(function),
        may_tile=fixed and len(main.writes) == 1 and len(function.params) == len(constants) + 1,
    )
