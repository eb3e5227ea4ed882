"""What a model's graph says of how its outputs may rightly differ: by a quantisation step, or where a tie decides."""

from __future__ import annotations

from typing import Any, Dict, List, NamedTuple, Optional

import numpy as np

# These keep the elements and their order.
_RESHAPES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# These only move or select elements, so a step stays a step.
_MOVES = _RESHAPES | {"Concat", "DepthToSpace", "Gather", "MaxPool", "Relu", "Slice", "Split", "Tile", "Transpose"}
_CHOICES, _COMPARISONS = {"ArgMax", "ArgMin", "TopK"}, {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_QUANTISERS = "QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention"  # how their names begin


class Decider(NamedTuple):
    """The operator that makes an output's integers or booleans from floats."""

    operands: List[str]  # the scores among which it chooses, or the two values that it compares
    axis: Optional[int]  # along which it chooses; None for a comparison


class OutputRules:
    """Reads a graph once, and answers for each of its outputs."""

    def __init__(self, graph: Any) -> None:
        from onnx import TensorProto

        self._makers = {name: node for node in graph.node for name in node.output}
        self._constants: Dict[str, Any] = {weight.name: weight for weight in graph.initializer}
        self._constants.update((n.output[0], n.attribute[0].t) for n in graph.node if n.op_type == "Constant")
        self.is_quantised = any(node.op_type.startswith(_QUANTISERS) for node in graph.node)
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        types.update(_attribute(node, "to", 0) for node in graph.node if node.op_type == "Cast")
        self.has_half_precision = TensorProto.FLOAT16 in types

    def step(self, name: str) -> float:
        """Returns the largest distance between two neighbouring values of a quantised output, or else 0."""
        from onnx import numpy_helper

        node = self._makers.get(name)
        if node is None:
            return 0.0
        if node.op_type in _MOVES:
            return max(map(self.step, node.input if node.op_type == "Concat" else node.input[:1]))
        if node.op_type == "DequantizeLinear":
            scale = self._constants.get(node.input[1])
            if scale is None or not scale.data_type or scale.external_data:
                return 0.0
            return float(np.abs(numpy_helper.to_array(scale)).max())
        return 1.0 if node.op_type.startswith(_QUANTISERS) and name == node.output[0] and _rounds(node) else 0.0

    def is_softmax(self, name: str) -> bool:
        node = self._makers.get(name)
        if node is None:
            return False
        return self.is_softmax(node.input[0]) if node.op_type in _MOVES - {"Concat"} else node.op_type == "Softmax"

    def decider(self, name: str) -> Optional[Decider]:
        """Returns the operator whose choice or comparison the output is, if it is one."""
        node = self._makers.get(name)
        if node is None:
            return None
        if node.op_type in _RESHAPES:
            return self.decider(node.input[0])
        if node.op_type in _CHOICES and name == node.output[-1]:
            return Decider([node.input[0]], _attribute(node, "axis", -1 if node.op_type == "TopK" else 0))
        return Decider(list(node.input), None) if node.op_type in _COMPARISONS else None


def _rounds(node: Any) -> bool:
    """Some of ONNX Runtime's own quantised operators give floats."""
    return node.op_type.startswith("QLinear") or node.op_type.endswith("QuantizeLinear")


def _attribute(node: Any, name: str, default: int) -> int:
    return next((int(attribute.i) for attribute in node.attribute if attribute.name == name), default)
