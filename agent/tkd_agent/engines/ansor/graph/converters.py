"""The ONNX operators that TVM 0.19's importer lacks, or misreads in their later opsets."""

from __future__ import annotations

import math
from functools import partial
from itertools import accumulate
from typing import Any, Callable, Dict

import numpy as np
from tvm import relay
from tvm.relay.frontend import onnx as importer
from tvm.relay.frontend.common import infer_shape, infer_type

Attributes = Dict[str, Any]
Converter = Callable[[Any, Attributes, Any], Any]

_CONSTANTS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def register() -> None:
    """Adds TKD's converters to the importer's table."""
    importer._get_convert_map = partial(_converters, importer._get_convert_map, {})


def _converters(stock: Callable[[int], Dict[str, Converter]], made: Dict[int, Any], opset: int) -> Dict[str, Converter]:
    """The importer asks at every node."""
    if opset not in made:
        table = made[opset] = stock(opset)
        mended = {"Constant": _constant, "Gelu": _gelu, "GridSample": _grid_sample, "Split": _split}
        mended.update((name, _reduce) for name in table if name.startswith("Reduce"))
        table.update({name: partial(convert, table[name]) for name, convert in mended.items()})
        table.update(GroupNormalization=_group_normalization, RMSNormalization=_rms_normalization)
    return made[opset]


def _number(value: float, like: Any) -> Any:
    return relay.const(value, infer_type(like).checked_type.dtype)


def _constant(stock: Converter, inputs: Any, attributes: Attributes, weights: Any) -> Any:
    for name in _CONSTANTS.keys() & attributes.keys():
        value = np.array(attributes[name], _CONSTANTS[name])
        return relay.const(value, value.dtype.name)
    return stock(inputs, attributes, weights)


def _gelu(stock: Converter, inputs: Any, attributes: Attributes, weights: Any) -> Any:
    if attributes.get("approximate") != b"tanh":
        return stock(inputs, attributes, weights)
    x = inputs[0]
    inner = _number(math.sqrt(2 / math.pi), x) * (x + _number(0.044715, x) * x * x * x)
    return _number(0.5, x) * x * (_number(1, x) + relay.tanh(inner))


def _grid_sample(stock: Converter, inputs: Any, attributes: Attributes, weights: Any) -> Any:
    """Opset 20 renamed its modes. TVM aborts if it inlines what both the image and the grid are made of."""
    inputs = importer.onnx_input([relay.annotation.stop_fusion(each) for each in inputs])
    mode = attributes.get("mode", b"linear")
    return stock(inputs, {**attributes, "mode": b"bi" + mode if mode in (b"linear", b"cubic") else mode}, weights)


def _reduce(stock: Converter, inputs: Any, attributes: Attributes, weights: Any) -> Any:
    """Of axes that come as an input, TVM keeps only the first."""
    if inputs[1] is not None and not isinstance(inputs[1], relay.Constant):
        raise ValueError("its axes are computed from the data")
    axes = attributes.get("axes", ()) if inputs[1] is None else tuple(inputs[1].data.numpy().reshape(-1).tolist())
    if not axes and attributes.get("noop_with_empty_axes"):
        return inputs[0]
    chosen = {"keepdims": attributes.get("keepdims", 1), **({"axes": axes} if axes else {})}
    return stock(importer.onnx_input(inputs[:1]), chosen, weights)


def _split(stock: Converter, inputs: Any, attributes: Attributes, weights: Any) -> Any:
    """From opset 18, the last part may be shorter."""
    parts, axis = attributes.get("num_outputs", 1), attributes.get("axis", 0)
    if parts == 1:
        return stock(inputs, attributes, weights)
    size = math.ceil(infer_shape(inputs[0])[axis] / parts)
    return relay.split(inputs[0], list(accumulate([size] * (parts - 1))), axis)


def _group_normalization(inputs: Any, attributes: Attributes, weights: Any) -> Any:
    """Its scale and bias are by group in opset 18, and by channel from 21."""
    x, scale, bias = inputs
    shape, (scales,) = infer_shape(x), infer_shape(scale)
    grouped = relay.reshape(x, (shape[0], attributes["num_groups"], -1))
    centred = grouped - relay.mean(grouped, 2, keepdims=True)
    normal = relay.reshape(_over_root_mean_square(centred, [2], attributes), (shape[0], scales, -1))
    return relay.reshape(normal * relay.reshape(scale, (-1, 1)) + relay.reshape(bias, (-1, 1)), shape)


def _rms_normalization(inputs: Any, attributes: Attributes, weights: Any) -> Any:
    axes = list(range(len(infer_shape(inputs[0]))))[attributes.get("axis", -1) :]
    return _over_root_mean_square(inputs[0], axes, attributes) * inputs[1]


def _over_root_mean_square(x: Any, axes: Any, attributes: Attributes) -> Any:
    return x / relay.sqrt(relay.mean(x * x, axes, keepdims=True) + _number(attributes.get("epsilon", 1e-5), x))
