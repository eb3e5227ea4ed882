"""The operators of a simplified model that TVM 0.19's importer misreads, or would unroll."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Dict

from tvm import relay
from tvm.relay.frontend import onnx as importer

from tkd_agent.engines.ansor.operators import narrow, recurrence
from tkd_agent.engines.common.operators.recurrence import OPERATORS
from tkd_agent.frontend.narrow.kernel import OPERATOR

Attributes = Dict[str, Any]
Converter = Callable[[Any, Attributes, Any], Any]


def register() -> None:
    """Adds TKD's converters to the importer's table."""
    importer._get_convert_map = partial(_converters, importer._get_convert_map, {})


def _converters(stock: Callable[[int], Dict[str, Converter]], made: Dict[int, Any], opset: int) -> Dict[str, Converter]:
    """The importer asks at every node."""
    if opset not in made:
        own = {"ReduceSum": _sum, OPERATOR: narrow.convert, **dict.fromkeys(OPERATORS, recurrence.convert)}
        made[opset] = {**stock(opset), **own}
    return made[opset]


def _sum(inputs: Any, attributes: Attributes, weights: Any) -> Any:
    """Of axes that come as an input, TVM keeps only the first."""
    if not isinstance(inputs[1], relay.Constant):
        raise ValueError("its axes are computed from the data")
    return relay.sum(inputs[0], inputs[1].data.numpy().tolist(), bool(attributes.get("keepdims", 1)))
