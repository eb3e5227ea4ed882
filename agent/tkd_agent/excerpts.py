"""Single operators of a network, each cut out as a model of its own, with the data that reaches it."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, List, Set

import numpy as np
from msgspec.structs import replace

from tkd_agent.arrays import Arrays, save_arrays
from tkd_agent.comparison import run_reference
from tkd_agent.engines import Engine
from tkd_agent.network import Network
from tkd_core.runtime import open_session

_MOST = 48


def cut_out(engine: Engine, network: Network, seed: int, folder: str) -> List[Network]:
    """Each is named for its operator. The unusual come first, as TVM has been tried most on the common ones."""
    import onnx

    model = onnx.load(network.path)
    varying = _varying(model.graph, set(network.inputs))
    nodes = _by_rarity([node for node in model.graph.node if varying.intersection(node.output)])[:_MOST]
    names = sorted({name for node in nodes for name in (*node.input, *node.output) if name} - set(network.inputs))
    inputs, _, _ = run_reference(network, 1, seed)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = {**inputs, **dict(zip(names, open_session(model.SerializeToString(), 1).run(names, inputs)))}
    excerpts = []
    for number, node in enumerate(nodes):
        if all(isinstance(values[name], np.ndarray) for name in (*node.input, *node.output) if name):
            path = Path(folder, f"{number}.onnx")
            given = {name: values[name] for name in node.input if name in varying}
            onnx.save(_alone(model, node, values, given), str(path))
            save_arrays(path.with_suffix(".npz"), given)
            excerpt = replace(
                network,
                name=f"the {node.op_type} operator {node.name or node.output[0]!r}",
                path=str(path),
                inputs={name: (array.dtype.name, array.shape) for name, array in given.items()},
                samples=str(path.with_suffix(".npz")),
            )
            excerpts.append(excerpt)
    return excerpts


def _varying(graph: Any, names: Set[str]) -> Set[str]:
    """The values that change with the inputs' data. TVM sees all others as constants."""
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and names.intersection(node.input):
            names.update(filter(None, node.output))
    return names


def _by_rarity(nodes: List[Any]) -> List[Any]:
    """One of each operator and set of attributes, then a second of each, and so on."""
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
    graph = helper.make_graph([node], "excerpt", list(map(declare, given)), outputs, constants)
    # Before version 4, a constant must also be an input.
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))
