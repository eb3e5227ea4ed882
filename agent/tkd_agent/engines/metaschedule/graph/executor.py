"""Programs for Relax's virtual machine: the untuned one is read, and one is written that calls the native runtime."""

from __future__ import annotations

from typing import Any, Dict, List, Optional

import tvm
from tvm import relax, tirx

from tkd_agent.engines.common.code import UNTUNED_PASSES
from tkd_agent.engines.common.compiler import Untuned
from tkd_agent.engines.common.operators.top_k import native_top_k
from tkd_agent.engines.common.targets import host_target
from tkd_agent.engines.metaschedule.graph.anchors import fuse_operators
from tkd_agent.engines.metaschedule.graph.functions import is_reshape, operators_in, read_graph
from tkd_agent.engines.metaschedule.graph.tasks import digest
from tkd_agent.engines.metaschedule.targets import compiler_target, parse_target
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.progress import announce
from tkd_agent.graph.emit import TVM_ENTRY
from tkd_agent.graph.executable import Argument
from tkd_core.hardware.device import Device


def schedule_untuned(module: Any, network: Network, device: Device) -> Untuned:
    """Does what `relax.build` does with the target's own pipeline, up to where it would plan the machine's memory."""
    target = compiler_target(device)
    stock = relax.backend.gpu_generic if device.kind == "gpu" else relax.backend.cpu_generic
    names: Dict[str, str] = {}  # by digest
    functions: Dict[str, Any] = {}
    operators: Dict[str, str] = {}

    def named(function: Any, given_name: str) -> Optional[str]:
        if is_reshape(function):
            return None
        name = names.setdefault(digest(function), f"tkd_untuned_{len(names)}")
        functions[name] = function.with_attr("global_symbol", name)
        operators[name] = operators_in(given_name)
        return name

    def build(instruments: List[Any]) -> Any:
        with target, tvm.transform.PassContext(3, config=UNTUNED_PASSES, instruments=instruments):
            return tirx.build(tvm.IRModule(functions), target)

    announce("optimising the graph")
    with native_top_k(), target, tvm.transform.PassContext(opt_level=3):
        passes = [*stock.library_dispatch_passes(target), *stock.legalize_passes(target)]
        passes = [fuse_operators if each.info.name == "FuseOps" else each for each in passes]
        return Untuned(read_graph(tvm.transform.Sequential(passes)(module), network, named), build, operators)


def describe_for_tvm(inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
    """Writes a program of one call, as the object files that TVM would link into a library."""
    builder = relax.BlockBuilder()
    given = [relax.Var(name, relax.TensorType(each.shape, each.dtype)) for name, each in inputs.items()]
    with builder.function("main", given):
        results = [relax.TensorType(each.shape, each.dtype) for each in outputs]
        builder.emit_func_output(builder.emit(relax.call_dps_packed(TVM_ENTRY, relax.Tuple(given), results)))
    files: List[str] = []
    program = relax.build(builder.get(), parse_target(host_target()))
    program.export_library("unwritten.so", fcompile=lambda _, made, **options: files.extend(made), workspace_dir=folder)
    return files
