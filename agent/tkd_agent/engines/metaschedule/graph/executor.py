"""Programs for Relax's virtual machine: the untuned one is read, and one is written that calls the native runtime."""

from __future__ import annotations

from typing import Any, Dict, List

import tvm
from tvm import relax, tirx

from tkd_agent.engines.common.code import generate
from tkd_agent.engines.common.top_k import native_top_k
from tkd_agent.engines.metaschedule.graph.plan import trace_calls
from tkd_agent.engines.metaschedule.targets import compiler_target
from tkd_agent.frontend.network import Network
from tkd_agent.graph.emit import TVM_ENTRY
from tkd_agent.graph.executable import Argument, Executable, Step
from tkd_core.hardware.device import Device


def lower_untuned(module: Any, network: Network, device: Device, stem: str) -> Executable:
    """As `relax.build` does with the target's own pipeline, up to where it would plan the machine's memory."""
    target = compiler_target(device)
    stock = relax.backend.gpu_generic if device.kind == "gpu" else relax.backend.cpu_generic
    with native_top_k(), target, tvm.transform.PassContext(opt_level=3):
        passes = [*stock.library_dispatch_passes(target), *stock.legalize_passes(target)]
        plan, weights, functions = trace_calls(tvm.transform.Sequential(passes)(module), network)
    names = {key: f"tkd_untuned_{n}" for n, key in enumerate(functions) if key not in plan.reshapes}

    def build(instruments: List[Any]) -> Any:
        named = tvm.IRModule({name: functions[key].with_attr("global_symbol", name) for key, name in names.items()})
        with target, tvm.transform.PassContext(3, config={"tirx.disable_assert": True}, instruments=instruments):
            return tirx.build(named, target)

    codes = dict(zip(names, generate(build, list(names.values()), device, stem))) if names else {}
    steps = [Step(codes.get(call.function), call.inputs, call.outputs) for call in plan.direct_calls()]
    return network.executable(plan.tensors, plan.inputs, plan.outputs, steps, lambda tensor: weights[str(tensor)])


def describe_for_tvm(inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
    builder = relax.BlockBuilder()
    given = [relax.Var(name, relax.TensorType(each.shape, each.dtype)) for name, each in inputs.items()]
    with builder.function("main", given):
        results = [relax.TensorType(each.shape, each.dtype) for each in outputs]
        builder.emit_func_output(builder.emit(relax.call_dps_packed(TVM_ENTRY, relax.Tuple(given), results)))
    files: List[str] = []
    program = relax.build(builder.get(), "llvm")
    program.export_library("unwritten.so", fcompile=lambda _, made, **options: files.extend(made), workspace_dir=folder)
    return files
