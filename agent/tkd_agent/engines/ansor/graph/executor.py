"""The graphs of TVM's executor: Relay's untuned one is read, and one is written that calls the native runtime."""

from __future__ import annotations

import json
import re
from functools import partial
from typing import Any, Dict, List, Optional

import tvm
from tvm import relay
from tvm.relay.backend.graph_executor_codegen import GraphExecutorCodegen

from tkd_agent.engines.ansor import kernels
from tkd_agent.engines.ansor.graph.folding import fold_constants
from tkd_agent.engines.common.code import UNTUNED_PASSES
from tkd_agent.engines.common.compiler import Untuned
from tkd_agent.engines.common.constants import as_array
from tkd_agent.engines.common.operators.top_k import native_top_k
from tkd_agent.engines.common.targets import host_target
from tkd_agent.frontend.progress import announce
from tkd_agent.graph.emit import TVM_ENTRY
from tkd_agent.graph.executable import Argument
from tkd_agent.graph.fused import Graph
from tkd_core.hardware.device import Device

_RESHAPE = "__nop"  # the executor's name for a node that shares its input's memory


def schedule_untuned(module: Any, device: Device) -> Untuned:
    """Does what `relay.build` does at its highest usual level, and reads the graph that it writes for its executor.

    Its passes drop every span, so its kernels have no anchors.
    """
    target = kernels.compiler_target(device)
    with native_top_k(), tvm.transform.PassContext(opt_level=3):
        announce("optimising the graph")
        optimized, _ = relay.optimize(_with_folded_weights(module, target), target)
        announce("scheduling the kernels")
        with target:
            text, lowered, weights = GraphExecutorCodegen(None, target).codegen(optimized, optimized["main"])
    functions = tvm.IRModule({name: each for some in lowered.values() for name, each in some.functions.items()})

    def build(instruments: List[Any]) -> Any:
        with tvm.transform.PassContext(3, config=UNTUNED_PASSES, instruments=instruments):
            return kernels.build_lowered(functions, target)

    graph = _read_graph(json.loads(text), weights)
    operators = {name: re.sub(r"^.*?fused_|_\d+$", "", name) for name, _, _ in graph.calls if name}
    return Untuned(graph, build, operators)


def _with_folded_weights(module: Any, target: Any) -> Any:
    """Runs early those of `relay.optimize`'s passes that give it weights to fold. It would build a kernel for each."""
    passes = relay.transform
    plain = [passes.InferType(), passes.SimplifyInference(), fold_constants]
    with target:
        return tvm.transform.Sequential([*plain, passes.BackwardFoldScaleAxis(), fold_constants])(module)


def _read_graph(written: Dict[str, Any], weights: Dict[str, Any]) -> Graph[Optional[str]]:
    graph: Graph[Optional[str]] = Graph()
    (_, dtypes), (_, shapes) = written["attrs"]["dltype"], written["attrs"]["shape"]
    tensors = [Argument("bool" if dtype == "uint1" else dtype, tuple(shape)) for dtype, shape in zip(dtypes, shapes)]
    firsts = written["node_row_ptr"]  # the number of each node's first tensor

    def entries(places: List[List[int]]) -> List[int]:
        return [firsts[node] + output for node, output, _ in places]

    for node, first, end in zip(written["nodes"], firsts, firsts[1:]):
        if node["op"] == "tvm_op":
            name = node["attrs"]["func_name"]
            graph.call(None if name == _RESHAPE else name, entries(node["inputs"]), tensors[first:end])
        elif node["name"] in weights:
            graph.add_weight(tensors[first], partial(as_array, weights[node["name"]]))
        else:
            graph.inputs[node["name"]] = graph.add(tensors[first])
    graph.outputs = entries(written["heads"])
    return graph


def describe_for_tvm(inputs: Dict[str, Argument], outputs: List[Argument], folder: str) -> List[str]:
    """Writes a graph of one call, as the object files that TVM would link into a library."""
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
