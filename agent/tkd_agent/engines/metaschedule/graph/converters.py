"""The ONNX operators that Relax imports in a form that stops its own passes."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, Callable, Dict

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend as importer


class _Clip(importer.OnnxOpConverter):
    """Relax's is lowered at once, and so the layout would change before and after each."""

    @classmethod
    def _impl_v11(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
        result = inputs[0]
        for bound, limit in ((inputs[1], relax.op.maximum), (inputs[2], relax.op.minimum)):
            is_nan = isinstance(bound, tvm.ir.GenericConst) and np.isnan(bound.value.numpy()).any()
            result = result if bound is None or is_nan else limit(result, bound)
        return result


def _between(value: Any, least: float, most: float) -> Any:
    return relax.op.minimum(relax.op.maximum(value, _like(value, least)), _like(value, most))


def _like(tensor: Any, number: float) -> Any:
    return relax.const(number, tensor.ty.dtype)


class _HardSigmoid(importer.OnnxOpConverter):
    """Relax's has its Clip inside."""

    @classmethod
    def _impl_v1(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
        x, slope, offset = inputs[0], attributes.get("alpha", 0.2), attributes.get("beta", 0.5)
        return _between(builder.normalize(relax.op.add(relax.op.multiply(x, _like(x, slope)), _like(x, offset))), 0, 1)


class _HardSwish(importer.OnnxOpConverter):
    @classmethod
    def _impl_v14(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
        return relax.op.multiply(inputs[0], _HardSigmoid._impl_v1(builder, inputs, {"alpha": 1 / 6}, weights))


class _LeakyRelu(importer.OnnxOpConverter):
    """Relax's layout pass does not know its own."""

    @classmethod
    def _impl_v1(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
        x, slope = inputs[0], attributes.get("alpha", 0.01)
        scaled = relax.op.multiply(x, _like(x, slope))
        return relax.op.nn.relu(x) if slope == 0 else (relax.op.maximum if slope <= 1 else relax.op.minimum)(x, scaled)


def _in_pairs(combine: Callable[[Any, Any], Any]) -> Any:
    """Relax stacks the operands along a new axis, which its layout pass cannot follow."""

    class Converter(importer.OnnxOpConverter):
        @classmethod
        def _impl_v1(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
            return reduce(combine, inputs)

    return Converter


_OWN = {
    "Clip": _Clip,
    "HardSigmoid": _HardSigmoid,
    "HardSwish": _HardSwish,
    "LeakyRelu": _LeakyRelu,
    "Sum": _in_pairs(relax.op.add),
    "Max": _in_pairs(relax.op.maximum),
    "Min": _in_pairs(relax.op.minimum),
}


def _converters(stock: Callable[[], Dict[str, Any]]) -> Dict[str, Any]:
    return {**stock(), **_OWN}


def register() -> None:
    """Adds TKD's converters to the importer's table."""
    importer._get_convert_map = partial(_converters, importer._get_convert_map)
