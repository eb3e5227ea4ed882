"""Single operators of a network, each cut out as a model of its own, with the data that reaches it."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, List

import numpy as np

from tkd_agent.frontend.inputs import Arrays, save_arrays
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.refusals import label
from tkd_agent.verify.compare import first_case
from tkd_core.jobs.graphs import branches, needed_nodes, varying
from tkd_core.system.sessions import open_session

_MOST = 48


def cut_out(network: Network, seed: int, folder: str) -> List[Network]:
    """Returns a control that any working TVM passes, and then the network's own operators, each as a model."""
    import onnx

    model = onnx.load(network.path)
    live = needed_nodes(model.graph.node, network.outputs)
    computed = varying(live, network.inputs)
    candidates = [node for node in live if computed.intersection(node.output) and not branches(node)]
    nodes = _by_rarity(candidates)[:_MOST]
    names = sorted({name for node in nodes for name in (*node.input, *node.output) if name} - set(network.inputs))
    inputs = first_case(network, seed).inputs
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = {**inputs, **dict(zip(names, open_session(model.SerializeToString(), 1).run(names, inputs)))}
    operators: List[Network] = []

    def add(node: Any, values: Arrays, given: Arrays) -> None:
        path = Path(folder, f"{len(operators)}.onnx")
        onnx.save(_alone(model, node, values, given), str(path))
        save_arrays(path.with_suffix(".npz"), given)
        types = {name: (array.dtype.name, array.shape) for name, array in given.items()}
        # With no `dtype`: a value may overflow it and do the network no harm, as an attention mask's does.
        outputs, samples = tuple(filter(None, node.output)), str(path.with_suffix(".npz"))
        operators.append(Network(label(node), str(path), types, outputs, samples=samples, tolerance=network.tolerance))

    ones = np.ones(4, np.float32)
    add(onnx.helper.make_node("Neg", ["x"], ["y"]), {"x": ones, "y": -ones}, {"x": ones})
    for node in nodes:
        if all(isinstance(values[name], np.ndarray) for name in (*node.input, *node.output) if name):
            add(node, values, {name: values[name] for name in node.input if name in computed})
    return operators


def _by_rarity(nodes: List[Any]) -> List[Any]:
    """One of each operator and set of attributes, then a second, and so on. TVM is least tried on the unusual."""
    uses = Counter(node.op_type for node in nodes)
    seen: Counter[Any] = Counter()

    def rank(node: Any) -> Any:
        kind = node.op_type, *(attribute.SerializeToString() for attribute in node.attribute)
        seen[kind] += 1
        return seen[kind], uses[node.op_type]

    return sorted(nodes, key=rank)


def _alone(model: Any, node: Any, values: Arrays, given: Arrays) -> Any:
    from onnx import helper, numpy_helper

    def declare(name: str) -> Any:
        array = values[name]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    constants = [numpy_helper.from_array(values[name], name) for name in set(node.input) - {"", *given}]
    outputs = [declare(name) for name in node.output if name]
    graph = helper.make_graph([node], "operator", list(map(declare, given)), outputs, constants)
    # Before version 4, a constant must also be an input.
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))
