"""TVM's targets and compute graphs, in TKD's own terms."""

from __future__ import annotations

from typing import Any, Dict, List, Sequence

import numpy as np
import tvm
from tvm import te, tir

from tkd_agent.engines.common.devices import with_vectors_and_caches
from tkd_agent.engines.common.expressions import Unknown, evaluate
from tkd_core.hardware.device import Device, device_from_target
from tkd_core.ir.computation import Computation, Index, Operation, Read

_CALL_COST = 10  # exp, erf and the like, in additions


def describe_device(target: Any, hardware: List[int]) -> Device:
    """Describes the device of a user's own task, from its target and its `hardware_params`."""
    device = device_from_target(str(target.attrs.get("mcpu", target.kind.name)), str(target), hardware)
    return device if device.kind == "gpu" else with_vectors_and_caches(device, target)


def describe_computation(dag: Any) -> Computation:
    """Describes each stage of a ComputeDAG, in the order by which Ansor's steps number them."""
    operations = list(dag.get_init_state().stage_ops)
    return tuple(_describe_operation(operation, operations) for operation in operations)


def _describe_operation(operation: Any, operations: List[Any]) -> Operation:
    dtype = str(operation.output(0).dtype)
    if not isinstance(operation, te.ComputeOp):
        return Operation(tuple(map(int, operation.output(0).shape)), dtype=dtype)
    axes = [*operation.axis, *operation.reduce_axis]
    # An adaptive pool's window depends on where it is; take the first.
    extents = tuple(max(_evaluate(axis.dom.extent, axes), 1) for axis in axes)
    attributes = operation.attrs or {}
    packed = [tensor.op for tensor in attributes.get("layout_free_placeholders", [])]
    nodes: List[Any] = []
    for body in operation.body:
        tir.stmt_functor.post_order_visit(body, nodes.append)

    reads: Dict[int, Read] = {}
    cost, branches = 1, False
    for node in nodes:
        if isinstance(node, tir.ProducerLoad):
            source = node.producer.op
            shape = tuple(map(int, node.producer.shape))
            indices = tuple(_describe_index(index, axes, extents) for index in node.indices)
            reads[operations.index(source)] = Read(operations.index(source), shape, indices, source in packed)
        elif isinstance(node, tir.Call):
            is_branch = getattr(node.op, "name", "") == "tir.if_then_else"
            branches |= is_branch
            cost += 1 if is_branch else _CALL_COST
        elif isinstance(node, tir.expr.BinaryOpExpr) and "float" in node.dtype:
            cost += 1
    rank = len(operation.axis)
    return Operation(extents[:rank], extents[rank:], tuple(reads.values()), cost, branches, dtype=dtype)


def _evaluate(expression: Any, axes: List[Any], moved: int = -1, position: int = 0) -> int:
    """With one axis at a position and the rest at zero. An index that depends on data counts as zero."""
    try:
        return int(evaluate(expression, [(axis.var, np.array(position * (n == moved))) for n, axis in enumerate(axes)]))
    except Unknown:
        values = {axis.var: tir.const(position * (n == moved), axis.var.dtype) for n, axis in enumerate(axes)}
    value = tvm.arith.Analyzer().simplify(tir.stmt_functor.substitute(expression, values))  # which is far slower
    return int(value) if isinstance(value, tir.IntImm) else 0


def _describe_index(index: Any, axes: List[Any], extents: Sequence[int]) -> Index:
    """How far the index moves with each axis. Winograd's divide and wrap, so probe at both ends."""
    origin, terms = _evaluate(index, axes), []
    used = tir.analysis.undefined_vars(index)
    for number, (axis, extent) in enumerate(zip(axes, extents)):
        if extent > 1 and any(axis.var.same_as(variable) for variable in used):
            stride = max(abs(_evaluate(index, axes, number, end) - origin) / end for end in (1, extent - 1))
            terms.append((number, round(stride, 3)))
    return tuple(terms)
