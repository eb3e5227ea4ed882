"""Single operators of a network, each cut out as a model of its own, with the data that reaches it."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, List, Set

import numpy as np

from tkd_agent.frontend.inputs import Arrays, save_arrays
from tkd_agent.frontend.network import Network
from tkd_agent.verify.compare import first_case
from tkd_core.system.sessions import open_session

_MOST = 48


def cut_out(network: Network, seed: int, folder: str) -> List[Network]:
    """Returns a control that any working TVM passes, and then the network's own operators, each as a model."""
    import onnx

    model = onnx.load(network.path)
    varying = _varying(model.graph, set(network.inputs))
    candidates = [node for node in _live(model.graph) if varying.intersection(node.output) and not _branches(node)]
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
        name = f"the {node.op_type} operator {node.name or node.output[0]!r}"
        types = {name: (array.dtype.name, array.shape) for name, array in given.items()}
        # With no `dtype`: a value may overflow it and do the network no harm, as an attention mask's does.
        outputs, samples = tuple(filter(None, node.output)), str(path.with_suffix(".npz"))
        operators.append(Network(name, str(path), types, outputs, samples=samples, tolerance=network.tolerance))

    ones = np.ones(4, np.float32)
    add(onnx.helper.make_node("Neg", ["x"], ["y"]), {"x": ones, "y": -ones}, {"x": ones})
    for node in nodes:
        if all(isinstance(values[name], np.ndarray) for name in (*node.input, *node.output) if name):
            add(node, values, {name: values[name] for name in node.input if name in varying})
    return operators


def _branches(node: Any) -> List[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: Any) -> Set[str]:
    """A branch or a loop's body also reads values of the graph around it."""
    return set(node.input).union(*(_reads(inner) for graph in _branches(node) for inner in graph.node))


def _live(graph: Any) -> List[Any]:
    """The nodes that reach an output."""
    needed = {value.name for value in graph.output}
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, _reads(node)))
    return [node for node in graph.node if needed.intersection(node.output)]


def _varying(graph: Any, names: Set[str]) -> Set[str]:
    """The values that change with the inputs' data. TVM sees all others as constants."""
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and names & _reads(node):
            names.update(filter(None, node.output))
    return names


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
