"""Built-in models: the training workloads, as one ONNX model of independent layers, and the doctor's tiny network.

The shipped models learn from the workloads, so none of their layers has the operator, kernel, stride and channel counts
of one in ResNet-18, MobileNet-V2, MobileNet-V3 or all-MiniLM-L6-v2, which are the benchmark.
"""

from __future__ import annotations

from typing import Any, List, Sequence

import numpy as np
from onnx import TensorProto, helper, numpy_helper

# Channels in and out, image size, kernel, stride, and what is fused after it.
_CONVOLUTIONS = [
    (3, 48, 160, 5, 2, "relu"), (4, 24, 192, 3, 2, "clip"), (4, 32, 128, 7, 2, "relu"),
    (32, 32, 64, 3, 1, "relu"), (48, 64, 42, 3, 1, "residual"), (32, 48, 56, 3, 1, "relu"),
    (128, 64, 28, 3, 1, "residual"), (256, 512, 7, 3, 1, "residual"), (192, 640, 8, 3, 1, "relu"),
    (384, 576, 5, 3, 1, "relu"), (32, 64, 80, 3, 2, "relu"), (96, 192, 28, 3, 2, "relu"),
    (192, 384, 14, 3, 2, "relu"), (128, 128, 40, 3, 2, "relu"), (32, 96, 26, 5, 1, "relu"),
    (64, 256, 56, 1, 1, "residual"), (512, 128, 28, 1, 1, "relu"), (1024, 256, 14, 1, 1, "relu"),
    (256, 1024, 7, 1, 1, "clip"), (896, 224, 7, 1, 1, "bias"), (16, 48, 96, 1, 1, "clip"),
    (112, 24, 48, 1, 1, "bias"), (56, 336, 14, 1, 1, "clip"), (320, 80, 20, 1, 1, "residual"),
    (96, 256, 28, 1, 2, "bias"), (384, 768, 14, 1, 2, "bias"), (512, 136, 1, 1, 1, "relu"),
    (40, 160, 56, 1, 1, "clip"), (176, 48, 28, 1, 1, "bias"), (72, 432, 14, 1, 1, "clip"),
    (448, 104, 14, 1, 1, "residual"), (208, 1248, 7, 1, 1, "clip"), (40, 24, 112, 1, 1, "bias"),
    (24, 3, 96, 3, 1, "bias"), (3, 40, 224, 3, 2, "relu"),
    (64, 128, 32, 3, 1, "relu"), (96, 96, 28, 3, 1, "residual"), (192, 192, 14, 3, 1, "relu"),
    (160, 320, 16, 3, 1, "residual"), (384, 256, 13, 3, 1, "relu"), (48, 160, 40, 3, 1, "relu"),
    (40, 16, 120, 3, 1, "relu"), (48, 16, 80, 1, 1, "bias"), (2, 16, 144, 3, 2, "relu"), (80, 32, 36, 1, 1, "residual"),
    (128, 384, 14, 1, 1, "clip"), (640, 64, 14, 1, 1, "residual"), (144, 112, 26, 1, 1, "relu"),
]  # fmt: skip
# Channels, image size, kernel, stride.
_DEPTHWISE = [
    (48, 96, 3, 1), (128, 56, 3, 2), (256, 28, 3, 1), (512, 14, 3, 1), (1024, 7, 3, 1), (336, 20, 5, 2),
    (168, 28, 5, 1), (80, 112, 3, 2), (416, 14, 3, 2), (160, 56, 3, 1), (720, 7, 5, 1),
]  # fmt: skip
# Rows, inputs, outputs.
_DENSE = [(1, 2048, 1000), (1, 768, 512), (64, 512, 512), (128, 256, 1024), (96, 1280, 320), (197, 192, 576)]
# Batch, rows, inner, columns.
_BATCHED = [(8, 96, 64, 96), (8, 160, 160, 48), (4, 256, 16, 256)]
# Operator, channels, image size, kernel, stride.
_POOLS = [("MaxPool", 96, 110, 3, 2), ("MaxPool", 128, 56, 2, 2), ("AveragePool", 192, 28, 3, 1)]
_GLOBAL_POOLS = [(2048, 7), (152, 28)]
_MEANS = [(1, 96, 768), (1, 196, 256)]


class _Graph:
    def __init__(self) -> None:
        self.nodes: List[Any] = []
        self.inputs: List[Any] = []
        self.weights: List[Any] = []
        self.outputs: List[Any] = []
        self._rng = np.random.default_rng(0)

    def input(self, *shape: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", TensorProto.FLOAT, shape))
        return str(self.inputs[-1].name)

    def constant(self, value: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value, np.float32), f"w{len(self.weights)}"))
        return str(self.weights[-1].name)

    def weight(self, *shape: int) -> str:
        return self.constant(self._rng.normal(scale=0.05, size=shape))

    def apply(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"y{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def layer(self, operator: str, inputs: Sequence[str], tail: str = "bias", **attributes: Any) -> None:
        result = self.apply(operator, inputs, **attributes)
        if tail == "clip":
            result = self.apply("Clip", [result, self.constant(0), self.constant(6)])
        elif tail == "relu":
            result = self.apply("Relu", [result])
        self.outputs.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, None))

    def model(self) -> bytes:
        graph = helper.make_graph(self.nodes, "workloads", self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()


def _window(kernel: int, stride: int) -> Any:
    return {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [(kernel - 1) // 2] * 4}


def training_model() -> bytes:
    """Returns the training workloads as an ONNX file."""
    g = _Graph()
    for inputs, outputs, size, kernel, stride, tail in _CONVOLUTIONS:
        operands = [g.input(1, inputs, size, size), g.weight(outputs, inputs, kernel, kernel), g.weight(outputs)]
        if tail == "residual":
            skip = g.input(1, outputs, size, size)
            g.layer("Add", [g.apply("Conv", operands, **_window(kernel, stride)), skip], "relu")
        else:
            g.layer("Conv", operands, tail, **_window(kernel, stride))
    for channels, size, kernel, stride in _DEPTHWISE:
        operands = [g.input(1, channels, size, size), g.weight(channels, 1, kernel, kernel), g.weight(channels)]
        g.layer("Conv", operands, "clip", group=channels, **_window(kernel, stride))
    for rows, inputs, outputs in _DENSE:
        g.layer("Gemm", [g.input(rows, inputs), g.weight(outputs, inputs), g.weight(outputs)], transB=1)
    for batch, rows, inner, columns in _BATCHED:
        g.layer("MatMul", [g.input(batch, rows, inner), g.input(batch, inner, columns)])
    for operator, channels, size, kernel, stride in _POOLS:
        g.layer(operator, [g.input(1, channels, size, size)], **_window(kernel, stride))
    for channels, size in _GLOBAL_POOLS:
        g.layer("GlobalAveragePool", [g.input(1, channels, size, size)])
    for shape in _MEANS:
        g.layer("ReduceMean", [g.input(*shape)], axes=[-1])
    return g.model()


def acceptance_model() -> bytes:
    """A tiny classifier, with a kernel of each common kind."""
    g = _Graph()
    x = g.apply("Relu", [g.apply("Conv", [g.input(1, 8, 32, 32), g.weight(32, 8, 3, 3)], **_window(3, 1))])
    x = g.apply("Flatten", [g.apply("MaxPool", [x], **_window(2, 2))])
    g.layer("Gemm", [x, g.weight(16, 32 * 16 * 16), g.weight(16)], transB=1)
    return g.model()
