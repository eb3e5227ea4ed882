"""An ONNX graph that is being rewritten: its shapes, its constants, and the nodes that take the old ones' place."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.frontend.network import ADDED
from tkd_agent.frontend.weights import map_weight, move_out
from tkd_core.system.files import write_file


def attribute(node: Any, name: str, default: Any = None) -> Any:
    """Returns the value of a node's attribute."""
    from onnx import helper

    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


class Editor:
    """A rewrite goes through `nodes`, calls `keep` or `add` for what should stand in each one's place, and `commit`s.

    The model is a simplified one, and its large weights lie in `folder`.
    """

    def __init__(self, model: Any, folder: Path) -> None:
        self._model, self._folder, self._numbers = model, folder, itertools.count()
        self._new: List[Any] = []
        self._survey()

    def _survey(self) -> None:
        import onnx

        graph = onnx.shape_inference.infer_shapes(self._model).graph
        self.nodes: List[Any] = list(graph.node)
        self.outputs = {value.name for value in graph.output}
        self._weights = {weight.name: weight for weight in self._model.graph.initializer}
        self._shapes: Dict[str, Tuple[int, ...]] = {}
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            sizes = tuple(dimension.dim_value for dimension in tensor.shape.dim)
            if tensor.elem_type == onnx.TensorProto.FLOAT and tensor.HasField("shape") and all(sizes):
                self._shapes[value.name] = sizes
        self._readers: Dict[str, List[Any]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                self._readers.setdefault(name, []).append(node)

    def shape(self, name: str) -> Optional[Tuple[int, ...]]:
        """Returns the shape of a float32 tensor that the graph computes, if it is known."""
        return None if name in self._weights else self._shapes.get(name)

    def readers(self, name: str) -> List[Any]:
        return self._readers.get(name, [])

    def is_constant(self, name: str) -> bool:
        return name in self._weights

    def constant(self, name: str) -> np.ndarray:
        from onnx import numpy_helper

        weight = self._weights[name]
        return map_weight(weight, self._folder) if weight.external_data else numpy_helper.to_array(weight)

    def add_constant(self, values: np.ndarray) -> str:
        """Adds a weight, and returns its name."""
        from onnx import numpy_helper

        name = self.new_name()
        self._model.graph.initializer.append(numpy_helper.from_array(np.ascontiguousarray(values), name))
        self._weights[name] = self._model.graph.initializer[-1]
        return name

    def keep(self, node: Any) -> None:
        self._new.append(node)

    def add(self, operator: str, inputs: Sequence[str], output: Optional[str] = None, **attributes: Any) -> str:
        """Adds a node, and returns the name of its one output."""
        from onnx import helper

        output = output or self.new_name()
        self._new.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def add_slice(
        self, tensor: str, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int], output: Optional[str] = None
    ) -> str:
        numbers = [self.add_constant(np.array(each, np.int64)) for each in (starts, ends, axes)]
        return self.add("Slice", [tensor, *numbers], output)

    def add_reshape(self, tensor: str, shape: Sequence[int], output: Optional[str] = None) -> str:
        return self.add("Reshape", [tensor, self.add_constant(np.array(shape, np.int64))], output)

    def import_domain(self, domain: str) -> None:
        """Declares the operators of a domain that some added nodes are from."""
        self._model.opset_import.add(domain=domain, version=1)

    def commit(self) -> None:
        """Makes the kept and added nodes the graph's. It drops the nodes and the weights that no output needs."""
        graph, nodes, read = self._model.graph, [], set(self.outputs)
        while self._new:
            node = self._new.pop()
            if read.intersection(node.output):
                nodes.append(node)
                read.update(node.input)
        del graph.node[:], graph.value_info[:]
        graph.node.extend(reversed(nodes))
        for number in reversed(range(len(graph.initializer))):
            if graph.initializer[number].name not in read:
                del graph.initializer[number]
        self._survey()

    def write(self, path: Path) -> None:
        move_out(self._model, path.with_suffix(".new-weights"))
        write_file(path, self._model.SerializeToString())

    def new_name(self, origin: str = "") -> str:
        """Returns an unused name. A profile counts the work on that tensor with the node that gives `origin`."""
        return f"{origin}{ADDED}{next(self._numbers)}"
