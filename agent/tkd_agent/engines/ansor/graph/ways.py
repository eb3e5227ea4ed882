"""The other ways to compute a fused convolution: Winograd's, and another layout."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

import numpy as np
from tvm import relay

from tkd_agent.engines.ansor.graph import winograd
from tkd_agent.engines.ansor.graph.importing import fuse
from tkd_agent.engines.ansor.graph.rewriting import in_order, operator_name, rewrite_calls

_WINOGRAD = {f"winograd-{tile}": tile for tile in winograd.TILES}
_CHANNELS_FIRST = "channels-first"
_FEWEST_CHANNELS = 8  # below that, Winograd's transforms cost more than any product could save


class Alternatives(NamedTuple):
    choice: str  # equal for the same convolution, whatever is fused after it
    filters: int  # the position of the parameter that each function takes in its own form
    functions: Dict[str, Any]


def reform(filters: np.ndarray, way: str) -> np.ndarray:
    """HWIO filters, as that way reads them."""
    return winograd.transform_filters(filters, _WINOGRAD[way]) if way in _WINOGRAD else filters.transpose(3, 2, 0, 1)


def _channels_first(call: Any, filters: Any) -> Any:
    kept = {name: getattr(call.attrs, name) for name in ("strides", "padding", "dilation", "channels", "kernel_size")}
    convolved = relay.nn.conv2d(relay.layout_transform(call.args[0], "NHWC", "NCHW"), filters, **kept)
    return relay.layout_transform(convolved, "NCHW", "NHWC")


def alternatives(function: Any, constants: Sequence[bool], lanes: int) -> Optional[Alternatives]:
    calls = [node for node in in_order(function.body) if operator_name(node) == "nn.conv2d"]
    if not calls:
        return None
    (call,), parameters = calls, list(function.params)
    attributes, position = call.attrs, parameters.index(call.args[1])
    kind = attributes.data_layout, attributes.kernel_layout, int(attributes.groups), call.checked_type.dtype
    if kind != ("NHWC", "HWIO", 1, "float32") or not constants[position] or call.args[0].same_as(call.args[1]):
        return None

    def rewritten(shape: Sequence[int], convolve: Callable[[Any], Any]) -> Any:
        filters = relay.var("filters", shape=shape, dtype="float32")
        body = rewrite_calls(function.body, lambda node, _: convolve(filters) if node.same_as(call) else None)
        return fuse(relay.Function([filters if n == position else p for n, p in enumerate(parameters)], body))

    def filled(extent: int) -> float:
        return extent / (math.ceil(extent / lanes) * lanes)

    height, width, inputs, outputs = shape = call.args[1].checked_type.concrete_shape
    steps: List[int] = [int(step) for step in (*attributes.strides, *attributes.dilation)]
    functions = {}
    if (height, width, max(steps)) == (3, 3, 1) and min(inputs, outputs) >= _FEWEST_CHANNELS:
        for name, tile in _WINOGRAD.items():
            planes = (tile + 2) ** 2, outputs, inputs
            functions[name] = rewritten(planes, partial(winograd.convolve, call, tile=tile))
    if steps[1] == 1 and filled(outputs) < 0.8 * filled(call.checked_type.concrete_shape[2]):
        functions[_CHANNELS_FIRST] = rewritten((outputs, inputs, height, width), partial(_channels_first, call))
    choice = f"conv2d {call.args[0].checked_type.concrete_shape} {shape} {steps} {list(attributes.padding)}"
    return Alternatives(choice, position, functions) if functions else None
