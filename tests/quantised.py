"""Small networks, and ONNX Runtime's own quantiser."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from samples import onnx_model

node = helper.make_node
QDQ, OPERATORS = quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator
SIGNED, UNSIGNED = quantization.QuantType.QInt8, quantization.QuantType.QUInt8


def classifier():
    """It has a picture's three channels, a pool, a depthwise layer, a residual sum, and channels in no whole words."""
    nodes = [
        node("Conv", ["x", "stem", "bias"], ["a"], pads=[1, 0, 1, 2], strides=[2, 1]),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[3, 3], strides=[1, 2], pads=[1] * 4),
        node("Conv", ["c", "depthwise"], ["d"], pads=[2] * 4, dilations=[2, 2], group=16),
        node("Conv", ["d", "wide"], ["e"], pads=[1] * 4),
        node("Add", ["e", "c"], ["f"]),
        node("Conv", ["f", "odd"], ["g"]),
        node("Conv", ["g", "last"], ["h"]),
        node("GlobalAveragePool", ["h"], ["i"]),
        node("Flatten", ["i"], ["j"]),
        node("Gemm", ["j", "dense", "offsets"], ["y"], transB=1),
    ]
    weights = {"stem": (16, 3, 3, 3), "bias": (16,), "depthwise": (16, 1, 3, 3), "wide": (16, 16, 3, 3)}
    weights |= {"odd": (7, 16, 1, 1), "last": (24, 7, 1, 1), "dense": (10, 24), "offsets": (10,)}
    return onnx_model(nodes, {"x": (1, 3, 14, 12)}, weights)


def detector():
    """It joins branches of different scales, gates and shuffles them, and has operators with no narrow kernel."""

    def constant(name, *values):
        return node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, np.int64)))

    nodes = [
        node("Conv", ["x", "left"], ["a"]),
        node("Sigmoid", ["a"], ["gate"]),
        node("Mul", ["a", "gate"], ["b"]),
        node("Conv", ["x", "grouped"], ["c"], group=2),
        node("LeakyRelu", ["c"], ["d"]),
        node("Concat", ["b", "d"], ["e"], axis=1),
        constant("groups", 2, 2, 8, 6, 5),
        node("Reshape", ["e", "groups"], ["f"]),
        node("Transpose", ["f"], ["g"], perm=[0, 2, 1, 3, 4]),
        constant("whole", 2, 16, 6, 5),
        node("Reshape", ["g", "whole"], ["h"]),
        node("AveragePool", ["h"], ["i"], kernel_shape=[3, 3], pads=[1] * 4),
        node("Conv", ["i", "head"], ["j"]),
        node("Softmax", ["j"], ["y"], axis=1),
    ]
    weights = {"left": (8, 8, 1, 1), "grouped": (8, 4, 1, 1), "head": (4, 16, 1, 1)}
    return onnx_model(nodes, {"x": (2, 8, 6, 5)}, weights)


def perceptron():
    nodes = [
        node("MatMul", ["x", "up"], ["a"]),
        node("Add", ["a", "bias"], ["b"]),
        node("Tanh", ["b"], ["c"]),
        node("MatMul", ["c", "down"], ["d"]),
        node("Add", ["d", "x"], ["y"]),
    ]
    return onnx_model(nodes, {"x": (1, 16, 32)}, {"up": (32, 50), "bias": (50,), "down": (50, 32)})


def convolution(change=np.asarray):
    nodes = [node("Conv", ["x", "filters", "bias"], ["y"], pads=[1, 2, 0, 1])]
    model = onnx.load_model_from_string(
        onnx_model(nodes, {"x": (1, 8, 9, 7)}, {"filters": (12, 8, 3, 3), "bias": (12,)})
    )
    filters = model.graph.initializer[0]
    filters.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(filters)), filters.name))
    return model.SerializeToString()


class _Noise(quantization.CalibrationDataReader):
    def __init__(self, model):
        (given,), rng = onnx.load_model_from_string(model).graph.input, np.random.default_rng(0)
        shape = [size.dim_value for size in given.type.tensor_type.shape.dim]
        self._samples = iter([{given.name: rng.normal(0.2, 1, shape).astype("f4")} for _ in range(8)])

    def get_next(self):
        return next(self._samples, None)


def _quantised(quantise, model, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(onnx.shape_inference.infer_shapes(onnx.load_model_from_string(model)), path)
        quantise(path, path, *arguments, **options)
        return path.read_bytes()


def static(model, form=QDQ, activations=UNSIGNED, weights=SIGNED, per_channel=True, **extra):
    options = {"per_channel": per_channel, "activation_type": activations, "weight_type": weights}
    return _quantised(quantization.quantize_static, model, _Noise(model), form, **options, extra_options=extra)


def dynamic(model, weights=SIGNED, per_channel=False):
    return _quantised(quantization.quantize_dynamic, model, weight_type=weights, per_channel=per_channel)
