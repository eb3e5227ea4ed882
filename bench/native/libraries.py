"""One network's `--trials 0` kernels and weights in two libraries: the native one, and one for TVM's graph executor.

The second is the baseline for the runtime. It has TVM's own thread pool and memory, and nothing else differs.
"""

from __future__ import annotations

import json
import math
import tempfile
import threading
from pathlib import Path
from typing import Any, Dict, List

from tkd_agent.frontend.inputs import save_arrays
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import build_order, link_tuned, list_orders, tuned_executable
from tkd_agent.graph.executable import Executable
from tkd_agent.graph.memory import plan_memory
from tkd_agent.jobs.preparing import extract, store_networks
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.search.tuner import Tuner
from tkd_agent.verify.compare import first_case
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.jobs.specs import Shapes

NATIVE, FOR_EXECUTOR, ARRAYS = "libmodel.so", "executor.so", "arrays.npz"


def make_libraries(model: Path, shapes: Shapes, folder: Path) -> None:
    """Unless they are there. ARRAYS has inputs, and ONNX Runtime's first output for them."""
    if (folder / ARRAYS).exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.resolve()) as work:
        (network,) = store_networks([model.name], [model.read_bytes()], shapes, Path(work))
        with WorkerPool(Path(work), "cpu", None, threading.Event()) as workers:
            device, link = workers.device, StandaloneLink(SHIPPED_STUDENTS["cpu"].read_bytes(), lambda _: None)
            artifacts = Artifacts.beside(network, device)
            extraction = workers.build(lambda builder: extract(builder, network, device, artifacts))
            decision = Tuner(workers, extraction, link).decide(-math.inf)
            kernels = workers.share_out(
                lambda builder, order: builder.call(build_order, artifacts, device, order, work, timeout=600),
                list_orders(artifacts, decision),
            )
        link_tuned(network, artifacts, device, decision, kernels, str(folder.resolve() / NATIVE))
        _export_for_executor(tuned_executable(network, artifacts, decision, kernels), folder / FOR_EXECUTOR)
        inputs, outputs = first_case(network, 0)
    save_arrays(folder / ARRAYS, {**inputs, "": outputs[0]})


def _export_for_executor(executable: Executable, path: Path) -> None:
    import tvm

    tensors, steps, outputs = executable.tensors, executable.steps, [tensor for _, tensor in executable.outputs]
    memory = plan_memory(tensors, list(executable.inputs.values()), steps, outputs)
    weights = {f"weight.{each.weight}": each.weight for each in memory.buffers if each.weight is not None}
    named = {**executable.inputs, **weights}
    nodes: List[Dict[str, Any]] = [{"op": "null", "name": name, "inputs": []} for name in named]
    places, starts = {tensor: [n, 0, 0] for n, tensor in enumerate(named.values())}, list(range(len(named) + 1))
    for code, inputs, results, _ in steps:
        counts = {"num_inputs": str(len(inputs)), "num_outputs": str(len(results))}
        attributes = {"func_name": code.function if code else "__nop", "flatten_data": "0", **counts}
        places.update((tensor, [len(nodes), n, 0]) for n, tensor in enumerate(results))
        nodes.append(
            {"op": "tvm_op", "name": str(len(nodes)), "attrs": attributes, "inputs": [places[t] for t in inputs]}
        )
        starts.append(len(places))
    graph = {
        "nodes": nodes,
        "arg_nodes": list(range(len(named))),
        "node_row_ptr": starts,
        "heads": [places[tensor] for tensor in outputs],
        "attrs": {
            "dltype": ["list_str", [tensors[tensor].dtype for tensor in places]],
            "shape": ["list_shape", [tensors[tensor].shape for tensor in places]],
            "storage_id": ["list_int", [memory.homes[tensor] for tensor in places]],
        },
    }
    arrays = {name: executable.weight(tensor).reshape(tensors[tensor].shape) for name, tensor in weights.items()}
    values = [part for name, array in arrays.items() for part in (name, tvm.nd.array(array))]
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")("llvm", "empty")
    factory = tvm.get_global_func("tvm.graph_executor_factory.create")(json.dumps(graph), empty, "default", *values)
    factory.export_library(str(path), addons=list({step.code.path for step in steps if step.code}))
