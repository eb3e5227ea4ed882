"""The task of a fused Relay function, as Ansor would extract it."""

from __future__ import annotations

from typing import Any, List, NamedTuple, Optional, Sequence

import msgspec
import tvm
from tvm import auto_scheduler, te, tir
from tvm.auto_scheduler.relay_integration import traverse_to_get_io_tensors

from tkd_agent.engines.ansor.describe import describe_computation
from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name
from tkd_agent.graph.executable import Argument
from tkd_agent.graph.fused import TaskDefinition
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation


class Tunable(NamedTuple):
    """A fused function as Ansor's ComputeDAG."""

    dag: Any
    order: List[int]  # for each of its inputs, the position among the function's


def as_tunable(function: Any) -> Optional[Tunable]:
    """Returns None if it has no reduction to tile, or an operator that brings its own loops."""
    names = [name for name in map(operator_name, in_order(function.body)) if name]
    if any(name.startswith("tkd.") for name in names):
        return None
    try:
        lowered = tvm.get_global_func("relay.backend.LowerToTE")(function)
        tensors, _, reduces = traverse_to_get_io_tensors(list(lowered.outputs))
        if not reduces:
            return None
        inputs = list(lowered.inputs)
        order = [next(n for n, t in enumerate(inputs) if t.same_as(x)) for x in tensors[: -len(lowered.outputs)]]
        return Tunable(auto_scheduler.ComputeDAG(tensors), order)
    except Exception:  # some operators exist only for a real target, and Ansor refuses those with loops of their own
        return None


def packed_argument(dag: Any) -> Optional[int]:
    """Returns the position of the operand whose layout Ansor may choose, and can."""
    operations = [op for op in dag.get_init_state().stage_ops if isinstance(op, te.ComputeOp)]
    for operation in operations:
        for free in (operation.attrs or {}).get("layout_free_placeholders", []):
            readers = [op for op in operations if any(tensor.op.same_as(free.op) for tensor in op.input_tensors)]
            names = "".join(axis.var.name for axis in (*operation.axis, *operation.reduce_axis))
            if len(readers) == 1 and names.isalpha():  # Ansor reads a digit in a name as an extent
                return next((n for n, tensor in enumerate(dag.tensors) if tensor.op.same_as(free.op)), None)
    return None


def packs(computation: Computation) -> bool:
    """Says whether a task's programs take a weight in a layout of their own."""
    return any(read.packed for operation in computation for read in operation.reads)


def _unpacked(computation: Computation) -> Computation:
    replace = msgspec.structs.replace
    return tuple(replace(op, reads=tuple(replace(read, packed=False) for read in op.reads)) for op in computation)


def _may_tile(dag: Any) -> bool:
    reducing = [op for op in dag.get_init_state().stage_ops if isinstance(op, te.ComputeOp) and op.reduce_axis]
    fixed = all(isinstance(axis.dom.extent, tir.IntImm) for op in reducing for axis in op.reduce_axis)
    return fixed and all(op.num_outputs == 1 for op in reducing)


def define_task(
    function: Any, constants: Sequence[bool], device: Device, dtype: Optional[str]
) -> Optional[TaskDefinition]:
    """Returns the function's task. Its key is Ansor's, with a prefix for whatever else makes its programs differ."""
    tunable = as_tunable(function)
    if tunable is None:
        return None
    dag, constant = tunable.dag, [constants[position] for position in tunable.order]
    constant += [False] * (len(dag.tensors) - len(constant))
    key, computation, free = dag.workload_key(), describe_computation(dag), packed_argument(dag)
    if dtype:  # Ansor's key does not always show it
        key = key.replace('["', f'["{dtype}-', 1)
    on_gpu = device.kind == "gpu"
    if packs(computation) and (on_gpu or free is None or not constant[free]):  # or it would be packed at every run
        key, computation = key.replace('["', '["unpacked-', 1), _unpacked(computation)
    return TaskDefinition(
        key=key,
        computation=computation,
        arguments=tuple(Argument(str(t.dtype), tuple(map(int, t.shape)), c) for t, c in zip(dag.tensors, constant)),
        saved=tvm.ir.save_json(dag.tensors),
        may_tile=_may_tile(dag),
    )
