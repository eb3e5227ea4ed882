"""Spells a call of any opset as at opset 16, as far as the two differ only in where an operand is given.

onnx's own converter goes one whole model at a time, and fails on the first operator that it has no step for.
"""

from __future__ import annotations

from typing import Any, Dict, Tuple

import numpy as np

from tkd_agent.frontend.simplify.values import OPSET, Call, Unsupported

# The opset from which these attributes are an operator's further inputs.
_BECAME_INPUTS: Dict[str, Tuple[int, Tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
}
_SATURATION = "saturate"  # which matters only to floats of 8 bits
_AXES_BECAME_AN_INPUT = 18  # for the reductions but the sum


def respelled(call: Call) -> Call:
    """What else has changed is left to the operator's rule, which finds the call's own opset in it."""
    call = call._replace(attributes={name: value for name, value in call.attributes.items() if name != _SATURATION})
    since, names = _BECAME_INPUTS.get(call.operator, (0, ()))
    if call.opset < since:
        further = (_as_input(call, name, call.attributes.pop(name, None)) for name in names)
        call = call._replace(inputs=(call.input(), *further))
    if call.operator == "Upsample" or (call.operator == "Resize" and call.opset < 11):
        attributes = {**call.attributes, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return Call(call.graph, "Resize", (call.input(), None, call.input(1)), attributes)
    if call.operator == "Scatter":
        return call._replace(operator="ScatterElements", opset=OPSET)
    if call.operator == "RoiAlign" and call.opset < OPSET:
        call.attributes["coordinate_transformation_mode"] = "output_half_pixel"
    if call.operator.startswith("Reduce") and call.operator != "ReduceSum" and call.opset >= _AXES_BECAME_AN_INPUT:
        if not all(value.is_known for value in call.given[1:]):
            raise Unsupported("has axes that depend on the data")
        return call._replace(
            inputs=call.inputs[:1], attributes={**call.attributes, "axes": call.numbers(1)}, opset=OPSET
        )
    return call


def _as_input(call: Call, name: str, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, float):
        return call.graph.constant(value, call.input().dtype)
    return call.graph.constant(np.ravel(value), np.float32 if name == "scales" else np.int64)
