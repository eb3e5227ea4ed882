"""The ONNX operators that Relax lacks, or imports in a form that stops its own passes."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Dict

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend as importer

from tkd_agent.engines.common.operators import narrow
from tkd_agent.engines.common.operators.recurrence import OPERATORS, Loop
from tkd_agent.frontend.narrow.kernel import ATTRIBUTE, OPERATOR, decode_kernel

NARROW = "narrow_"  # begins the name of such a kernel's function


class _Clip(importer.OnnxOpConverter):
    """Relax's is lowered at once, and so the layout would change before and after each."""

    @classmethod
    def _impl_v11(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
        return relax.op.minimum(relax.op.maximum(inputs[0], inputs[1]), inputs[2])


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


def _of_two(combine: Callable[[Any, Any], Any]) -> Any:
    """Relax stacks the operands along a new axis, which its layout pass cannot follow."""

    class Converter(importer.OnnxOpConverter):
        @classmethod
        def _impl_v1(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
            return combine(*inputs)

    return Converter


class _Recurrent(importer.OnnxOpConverter):
    """Relax has none."""

    @classmethod
    def _impl_v1(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
        x, of_input, of_state, biases, _, *states = inputs
        loop, op = Loop.of(list(map(int, x.ty.shape)), list(map(int, of_input.ty.shape)), attributes), relax.op
        products = op.matmul(op.reshape(x, (loop.steps * loop.batch, -1)), op.permute_dims(op.squeeze(of_input, [0])))
        operands = map(builder.emit, (products, op.permute_dims(of_state, (0, 2, 1)), biases, *states))
        result = builder.emit_te(loop.compute, *operands, primfunc_name_hint="recurrence")
        return relax.Tuple([op.reshape(op.strided_slice(result, [0], [a], [b]), shape) for a, b, shape in loop.outputs])


class _Narrow(importer.OnnxOpConverter):
    @classmethod
    def _impl_v1(cls, builder: Any, inputs: Any, attributes: Any, weights: Any) -> Any:
        kernel = decode_kernel(attributes[ATTRIBUTE])
        name = NARROW + kernel.name
        return builder.call_te(lambda *tensors: narrow.compute(kernel, tensors), *inputs, primfunc_name_hint=name)


_OWN = {
    OPERATOR: _Narrow,
    "Clip": _Clip,
    "HardSigmoid": _HardSigmoid,
    "HardSwish": _HardSwish,
    "LeakyRelu": _LeakyRelu,
    "Max": _of_two(relax.op.maximum),
    "Min": _of_two(relax.op.minimum),
    **dict.fromkeys(OPERATORS, _Recurrent),
}


def _converters(stock: Callable[[], Dict[str, Any]]) -> Dict[str, Any]:
    return {**stock(), **_OWN}


def register() -> None:
    """Adds TKD's converters to the importer's table."""
    importer._get_convert_map = partial(_converters, importer._get_convert_map)
