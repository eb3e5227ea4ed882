"""TVM's targets and compute graphs, in TKD's own terms."""

from __future__ import annotations

import platform
from typing import Any, Dict, List, Sequence

import msgspec
import tvm
from tvm import te, tir
from tvm.target import codegen

from tkd_agent.board import read_board
from tkd_agent.machine import cache_sizes
from tkd_core.computation import Computation, Index, Operation, Read
from tkd_core.device import Device, device_from_target, is_cuda
from tkd_core.errors import InputError, gist

_CALL_COST = 10  # exp, erf and the like, in additions
_FIXED_THREADS = 256  # in a block of TVM's own schedules. Its 1,024 leave each thread of a TX2 only 32 registers


def host_target() -> str:
    arm = f" -mtriple={codegen.llvm_get_system_triple()} -mattr=+neon" * (platform.machine() == "aarch64")
    return f"llvm -mcpu={codegen.llvm_get_system_cpu()}{arm}"


def with_host(target: str) -> Any:
    """A GPU's kernels are launched by code for this machine."""
    return tvm.target.Target(target, host=host_target() if is_cuda(target) else None)


def _complete_cuda(wanted: str) -> str:
    if tvm.get_global_func("target.build.cuda", allow_missing=True) is None:
        raise InputError("the agent's TVM was built without CUDA; use --target cpu, or see docs/jetson.md")
    if "-arch=" not in wanted:
        known = read_board().gpu
        if not known and not tvm.cuda().exist:
            raise InputError("the agent sees no CUDA device; run `tkd-agent doctor --target cuda` there")
        wanted += f" {known.target.split()[1]}" if known else f" -arch=sm_{tvm.cuda().compute_version.replace('.', '')}"
    return wanted if "-max_num_threads=" in wanted else f"{wanted} -max_num_threads={_FIXED_THREADS}"


def describe_gpu(target: Any, threads: int) -> Device:
    """The board's table knows the registers, and the driver the rest."""
    device, live = read_board().gpu or device_from_target(str(target.arch), str(target)), tvm.cuda()
    if live.exist:
        device = msgspec.structs.replace(
            device, multiprocessors=live.multi_processor_count, warp=live.warp_size,
            shared_bytes=live.max_shared_memory_per_block, max_threads=live.max_threads_per_block,
        )  # fmt: skip
    return msgspec.structs.replace(device, target=str(target), cores=threads)


def choose_target(wanted: str, threads: int) -> Any:
    if wanted == "cpu":
        wanted = host_target()
    if is_cuda(wanted):
        wanted = _complete_cuda(wanted)
    try:
        target = tvm.target.Target(wanted)
    except (ValueError, tvm.TVMError) as error:
        raise InputError(f"TVM does not know the target {wanted!r} ({gist(error)}); use --target cpu") from None
    if is_cuda(wanted):
        return target
    if target.kind.name != "llvm":
        raise InputError(f"TKD has no schedules for {wanted!r}; use --target cpu, cuda, or an llvm or cuda target")
    if target.mcpu and target.mcpu not in map(str, codegen.llvm_get_cpu_archlist(target)):
        raise InputError(f"LLVM does not know the processor {target.mcpu!r}; use --target cpu, or correct -mcpu")
    return tvm.target.Target({**target.export(), "num-cores": threads})


def describe_device(target: Any, hardware: List[int]) -> Device:
    """For a CPU, the caches are taken to be this machine's."""
    device = device_from_target(str(target.attrs.get("mcpu", target.kind.name)), str(target), hardware)
    if device.kind == "gpu":
        return device
    features = set(map(str, codegen.llvm_get_cpu_features(target)))
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if vector_bytes == 64 else device.registers
    return msgspec.structs.replace(device, vector_bytes=vector_bytes, registers=registers, **cache_sizes())


def describe_computation(dag: Any) -> Computation:
    operations = list(dag.get_init_state().stage_ops)
    return tuple(_describe_operation(operation, operations) for operation in operations)


def _describe_operation(operation: Any, operations: List[Any]) -> Operation:
    if not isinstance(operation, te.ComputeOp):
        return Operation(tuple(map(int, operation.output(0).shape)))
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
    return Operation(extents[:rank], extents[rank:], tuple(reads.values()), cost, branches)


def _evaluate(expression: Any, axes: List[Any], moved: int = -1, position: int = 0) -> int:
    """With one axis at a position and the rest at zero. An index that depends on data counts as zero."""
    values = {axis.var: tir.const(position if n == moved else 0, axis.var.dtype) for n, axis in enumerate(axes)}
    value = tvm.arith.Analyzer().simplify(tir.stmt_functor.substitute(expression, values))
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
