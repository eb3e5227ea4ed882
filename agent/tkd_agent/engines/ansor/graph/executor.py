"""The graphs of TVM's executor: Relay's untuned one is read, and one is written that calls the native runtime."""

from __future__ import annotations

import json
from typing import Any, Dict, List

import tvm
from tvm import relay
from tvm.relay.backend.graph_executor_codegen import GraphExecutorCodegen

from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.common.code import generate
from tkd_agent.engines.common.targets import host_target
from tkd_agent.engines.common.top_k import native_top_k
from tkd_agent.frontend.network import Network
from tkd_agent.graph.emit import TVM_ENTRY
from tkd_agent.graph.executable import Argument, Executable, Step
from tkd_core.hardware.device import Device

_RESHAPE = "__nop"  # the executor's name for a node that shares its input's memory


def lower_untuned(module: Any, network: Network, device: Device, stem: str) -> Executable:
    """As `relay.build` does at its highest usual level, up to where it would pack the result for its executor."""
    target = kernels.compiler_target(device)
    with native_top_k(), tvm.transform.PassContext(opt_level=3):
        optimized, _ = relay.optimize(module, target)
        with target:
            lowering = GraphExecutorCodegen(None, target)
            text, lowered, weights = lowering.codegen(optimized, optimized["main"])
    functions = tvm.IRModule({name: each for some in lowered.values() for name, each in some.functions.items()})
    names = [str(name.name_hint) for name in functions.get_global_vars()]

    def build(instruments: List[Any]) -> Any:
        with tvm.transform.PassContext(3, config={"tir.disable_assert": True}, instruments=instruments):
            return tvm.build(functions, target=target)

    codes = dict(zip(names, generate(build, names, device, stem))) if names else {}
    graph = json.loads(text)
    dtypes = ["bool" if dtype == "uint1" else dtype for dtype in graph["attrs"]["dltype"][1]]
    firsts, types = graph["node_row_ptr"], zip(dtypes, graph["attrs"]["shape"][1])
    given = {firsts[number]: graph["nodes"][number]["name"] for number in graph["arg_nodes"]}
    inputs = {name: tensor for tensor, name in given.items() if name not in weights}
    tensors = [Argument(dtype, tuple(shape), given.get(n) in weights) for n, (dtype, shape) in enumerate(types)]

    def entries(places: List[List[int]]) -> List[int]:
        return [firsts[node] + output for node, output, _ in places]

    steps = [
        Step(
            None if node["attrs"]["func_name"] == _RESHAPE else codes[node["attrs"]["func_name"]],
            entries(node["inputs"]),
            list(range(firsts[number], firsts[number + 1])),
        )
        for number, node in enumerate(graph["nodes"])
        if node["op"] == "tvm_op"
    ]
    return network.executable(tensors, inputs, entries(graph["heads"]), steps, lambda n: weights[given[n]].numpy())


def describe_for_tvm(inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
    tensors, count = [*inputs.values(), *outputs], len(inputs)
    attributes = {
        "func_name": TVM_ENTRY,
        "flatten_data": "0",
        "num_inputs": str(count),
        "num_outputs": str(len(outputs)),
    }
    call = {"op": "tvm_op", "name": TVM_ENTRY, "attrs": attributes, "inputs": [[n, 0, 0] for n in range(count)]}
    graph = {
        "nodes": [*({"op": "null", "name": name, "inputs": []} for name in inputs), call],
        "arg_nodes": list(range(count)),
        "node_row_ptr": [*range(count + 1), len(tensors)],
        "heads": [[count, n, 0] for n in range(len(outputs))],
        "attrs": {
            "dltype": ["list_str", [tensor.dtype for tensor in tensors]],
            "shape": ["list_shape", [tensor.shape for tensor in tensors]],
            "storage_id": ["list_int", list(range(len(tensors)))],
        },
    }
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")(host_target(), "empty")
    text = json.dumps(graph, ensure_ascii=False)  # TVM's reader knows no \u
    factory = tvm.get_global_func("tvm.graph_executor_factory.create")(text, empty, "default")
    return list(factory.export_library("unwritten.so", fcompile=lambda _, files: files, workspace_dir=folder))
